"""Steps a second of both backends beside every installed peer, with defaults and at their best.

python -m bench.throughput [WORKLOAD ...]
python -m bench.throughput --defaults-only [WORKLOAD ...]
python -m bench.throughput --env my_module:MyEnv
"""

from bench.arena import Score, race
from bench.command import options
from bench.contenders import LIMIT, OURS, default_settings, limit, our_settings, peer_settings
from bench.report import Report, best, best_peer, default, machine, ratio
from bench.workloads import WORKLOADS, Workload
from vecenv.adapters.factories import resolve
from vecenv.machine import usable_cores

# The least ratio to the best peer: on our better backend, and on multiprocessing.
OVER_PEERS = {"no-op": (5, 3), "no-op Dict": (5, 3), "no-op image": (2, None)}
# The least ratio to Gymnasium's SyncVectorEnv when both have their default settings, and so copy.
OVER_GYMNASIUMS_DEFAULTS = {"no-op image": 1.5}
NEAR_THE_LIMIT = ("CartPole", "MiniGrid", "Pong", "HalfCheetah")


def own_workload(name: str) -> Workload:
    env = resolve(name)()
    agents = len(getattr(env, "possible_agents", [None]))
    env.close()
    return Workload(lambda: resolve(name)(), agents)


def judge_defaults(report: Report, name: str, scores: list[Score]) -> None:
    mine, theirs = default(scores, OURS), default(scores, "Gymnasium")
    if mine and theirs:
        least = OVER_GYMNASIUMS_DEFAULTS.get(name, 1)
        report.aim(f"{name}: defaults over Gymnasium's", ratio(mine, theirs), at_least=least)


def judge_best(report: Report, name: str, scores: list[Score]) -> None:
    top, peer = best(scores, OURS), best_peer(scores)
    processes = best([s for s in scores if s.setting.startswith("multiprocessing")], OURS)
    on_either, on_processes = OVER_PEERS.get(name, (1, None))
    report.aim(f"{name}: over the best peer", ratio(top, peer), at_least=on_either)
    if on_processes:
        found = ratio(processes, peer)
        report.aim(f"{name}: multiprocessing over the best peer", found, at_least=on_processes)
    if name in NEAR_THE_LIMIT:
        report.aim(f"{name}: over the limit", ratio(top, best(scores, LIMIT)), at_least=0.90)
    if name == "MiniGrid":
        in_step = [s for s in scores if s.setting.startswith("multi") and "batch" not in s.setting]
        found = ratio(best(in_step, OURS), best(scores, "Gymnasium"))
        report.aim(f"{name}: synchronous multiprocessing over Gymnasium", found, at_least=1.5)


def main() -> None:
    parser = options(__doc__, seconds=0.08, repeats=51)
    parser.add_argument("workloads", nargs="*", help=", ".join(WORKLOADS))
    parser.add_argument("--env", help="a Gymnasium id or module:factory of your own")
    parser.add_argument("--num-envs", type=int, default=48)
    parser.add_argument("--defaults-only", action="store_true", help="race no other settings")
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"no such workload: {', '.join(unknown)}")
    chosen = {name: WORKLOADS[name] for name in args.workloads}
    if args.env:
        chosen[args.env] = own_workload(args.env)
    print(machine())
    report = Report()
    for name, work in (chosen or WORKLOADS).items():
        contenders = default_settings(work, args.num_envs)
        if not args.defaults_only:
            setup = (work, args.num_envs, usable_cores())
            contenders += [*our_settings(*setup), limit(*setup), *peer_settings(*setup)]
        scores = race(contenders, args.seconds, args.repeats, screen=True)
        report.add(name, scores, chart=True)
        judge_defaults(report, name, scores)
        if not args.defaults_only:
            judge_best(report, name, scores)
    if args.defaults_only:
        report.finish(args.out, "defaults", chart=False)
    else:
        report.finish(args.out, "throughput")


if __name__ == "__main__":
    main()
