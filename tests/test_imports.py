from tests.processes import finish, script


def test_importing_vecenv_loads_no_heavy_library():
    source = "import sys, vecenv; print(*{'torch', 'ray', 'rich'} & set(sys.modules))"
    assert finish(script(source)) == (0, "\n", "")


def test_the_gymnasium_drop_in_asks_for_a_gymnasium_with_autoreset_modes():
    code, _, err = finish(
        script("""
            import gymnasium, vecenv
            vars(gymnasium.vector).pop("AutoresetMode", None)  # as before 1.1
            vecenv.compat.GymnasiumVectorEnv
        """)
    )
    assert code == 1
    assert "pip install 'gymnasium>=1.1'" in err
