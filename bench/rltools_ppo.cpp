// Trains RLtools' PPO on its own Pendulum, then prints the seconds of training and the mean return.
// bench/rltools_peer.py builds and runs it. The settings are those in effect in RLtools' own
// Pendulum benchmark, and what is not set here is its default.

// The order matters. A network takes the dense layers that were declared before it, so unless
// those on BLAS come first it gets plain loops, which are several times slower.
#include <rl_tools/operations/cpu_mux.h>

#include <rl_tools/nn/optimizers/adam/instance/operations_generic.h>

#include <rl_tools/nn/operations_cpu_mux.h>
#include <rl_tools/rl/environments/pendulum/operations_generic.h>

#include <rl_tools/rl/algorithms/ppo/loop/core/operations_generic.h>
#include <rl_tools/rl/utils/evaluation/operations_generic.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>

namespace rlt = rl_tools;
namespace envs = rlt::rl::environments;
namespace ppo = rlt::rl::algorithms::ppo;
namespace evaluation = rlt::rl::utils::evaluation;

using Device = rlt::devices::DEVICE_FACTORY<>;
using Index = Device::index_t;
using Floats = rlt::numeric_types::Policy<float>;
using Random = Device::SPEC::RANDOM::ENGINE<>;
using Env = envs::Pendulum<envs::pendulum::Specification<float, Index>>;

constexpr Index UPDATES = 75, EPISODES = 100;

struct Settings : ppo::loop::core::DefaultParameters<Floats, Index, Env> {
    static constexpr Index N_ENVIRONMENTS = 4, ON_POLICY_RUNNER_STEPS_PER_ENV = 1024;
    static constexpr Index BATCH_SIZE = 256, EPISODE_STEP_LIMIT = 200;
    static constexpr Index ACTOR_HIDDEN_DIM = 64, CRITIC_HIDDEN_DIM = 64;
    using OPTIMIZER_PARAMETERS = rlt::nn::optimizers::adam::DEFAULT_PARAMETERS_PYTORCH<Floats>;

    struct PPO_PARAMETERS : ppo::DefaultParameters<Floats, Index, BATCH_SIZE> {
        static constexpr Index N_EPOCHS = 2;
        static constexpr float GAMMA = 0.9f, ACTION_ENTROPY_COEFFICIENT = 0, INITIAL_ACTION_STD = 2;
    };
};

using Config = ppo::loop::core::Config<Floats, Index, Random, Env, Settings>;
using Trainer = Config::State<Config>;

// From random starts, acting on the policy's mean.
static float mean_return(Device &device, Trainer &trainer) {
    using Spec =
        evaluation::Specification<Floats, Index, Env, EPISODES, Settings::EPISODE_STEP_LIMIT>;
    evaluation::Result<Spec> result;
    envs::DummyUI ui;
    rlt::evaluate(device, trainer.envs[0], ui, trainer.ppo.actor, result, trainer.rng,
                  rlt::Mode<rlt::mode::Evaluation<>>{});
    return result.returns_mean;
}

int main(int argc, char **argv) {
    char *end = nullptr;
    const Index seed = argc == 2 ? std::strtoull(argv[1], &end, 10) : 0;
    if (argc != 2 || end == argv[1] || *end) {
        std::fprintf(stderr, "usage: %s SEED\n", argv[0]);
        return 2;
    }
    Device device;
    Trainer trainer;
    rlt::malloc(device, trainer);
    rlt::init(device, trainer, seed);

    const auto start = std::chrono::steady_clock::now();
    for (Index update = 0; update < UPDATES; update++) rlt::step(device, trainer);
    const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;

    std::printf("%.6f %.3f\n", seconds.count(), mean_return(device, trainer));
    rlt::free(device, trainer);
}
