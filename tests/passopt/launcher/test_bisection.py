import json
import sys

from passopt.plans.plan import ModuleStage, SpeedPlan

COUNTER = "int bump(_Atomic int *counter) { return ++*counter; }\nint relay(int x) { return mix(x, 3); }\n"
BUILD = "passopt cc clang-22 -Oz -c mix.c"
STILL_ATOMIC = f"""{sys.executable} -c 'exit(bytes.fromhex("f00fc1") not in open("mix.o", "rb").read())'"""  # lock xadd


def test_a_failing_test_is_traced_to_its_function_and_pass(project):
    project.write("mix.c", project.read("mix.c").decode() + COUNTER)
    project.run(*BUILD.split(), PASSOPT_PLANS="record")
    (path,) = (project / "passopt-plans").glob("*.json")
    plan = json.loads(path.read_text()) | {"default": "", "functions": {"bump": "adce,lower-atomic,sccp"}}
    plan["functions"]["relay"], plan["stage"]["stock"] = "", {"relay": []}
    path.write_text(json.dumps(plan))
    project.write("passopt.toml", "unchecked = true\nplans.mode = 'replay'")
    found = json.loads(project.run("passopt", "bisect", "--build", BUILD, "--test", STILL_ATOMIC, "--json").stdout)
    assert (found["file"], found["function"], found["passes"]) == (str(project / "mix.c"), "bump", "lower-atomic")
    done = project.run("passopt", "bisect", "--build", BUILD, "--test", "false", check=False)
    assert done.returncode == 1 and "own objects too" in done.stderr


def test_a_build_command_that_does_not_rebuild_is_named(project):
    done = project.run("passopt", "bisect", "--build", "true", "--test", "false", check=False)
    assert done.returncode == 1 and "make -B" in done.stderr


def test_a_speed_plan_is_bisected_too(project):
    project.write("mix.c", project.read("mix.c").decode() + COUNTER)
    plan = SpeedPlan(
        stage=ModuleStage(), functions={"bump": "adce,lower-atomic"}, options={"mix": ("-unroll-count=2",)}
    )
    project.write("passopt-plans/mix.c.speed.json", plan.to_json())
    project.write("passopt.toml", "unchecked = true")
    words = ("--build", BUILD.replace("-Oz", "-O3"), "--test", STILL_ATOMIC, "--json")
    found = json.loads(project.run("passopt", "bisect", *words).stdout)
    assert (found["part"], found["function"], found["passes"], found["position"]) == (
        "function",
        "bump",
        "lower-atomic",
        2,
    )
