"""How the matrix spreads its steps over processes, and a GPU's memory over those."""

import itertools
import multiprocessing
import os
import time
from functools import partial

import pytest
import torch

from portakern import suite
from portakern.suite.case import Cases
from portakern.tools.matrix import capacity, checks, plan, runner, worker
from portakern.tools.matrix.capacity import GIB
from portakern.tools.matrix.pool import Pool

ON_GPU = plan.Job("sm_90a", "hardware", device="cuda:0")

is_spoilt = False  # in a worker


@pytest.fixture
def forking(monkeypatch):
    """A forked worker need not import torch, and inherits what a test has patched."""
    context = multiprocessing.get_context("fork")
    ends = []  # the parent's, which a spawned process would not hold open
    serve, pipe = worker._serve, context.Pipe

    def closing(*args):
        torch.set_num_threads(1)  # the parent's OpenMP threads are gone
        for ours, _ in ends:
            ours.close()
        serve(*args)

    monkeypatch.setattr(context, "Pipe", lambda: ends.append(pipe()) or ends[-1])
    monkeypatch.setattr(multiprocessing, "get_context", lambda method: context)
    monkeypatch.setattr(worker, "_serve", closing)
    yield
    assert multiprocessing.active_children() == []


def meet(folder, count):
    """Ends only if that many processes run it side by side."""
    (folder / str(os.getpid())).touch()
    while len(list(folder.iterdir())) < count:
        time.sleep(0.01)
    return os.getpid()


def pid_after(seconds):
    time.sleep(seconds)
    return os.getpid()


def spoil():
    global is_spoilt
    is_spoilt = True
    return os.getpid()


def is_usable():
    return not is_spoilt


def outcomes_of(steps, count):
    with Pool(count, 1, is_usable) as pool:
        numbered = list(pool.run(steps))
    assert sorted(number for number, _ in numbered) == list(range(len(steps)))
    return [outcome for _, outcome in sorted(numbered)]


def test_steps_run_side_by_side(forking, tmp_path, monkeypatch):
    monkeypatch.setattr(worker, "SECONDS_FOR_A_STEP", 20)
    outcomes = outcomes_of([partial(meet, tmp_path, 4)] * 4, 4)
    assert {str(pid) for pid in outcomes} == {path.name for path in tmp_path.iterdir()}


def test_neighbours_stay_in_one_process(forking):
    """They share kernels. Steps that were dealt in turn would change hands some 150 times."""
    pids = outcomes_of([partial(pid_after, 0.005)] * 200, 4)
    assert len(set(pids)) == 4
    assert len(list(itertools.groupby(pids))) < 40


def test_a_crash_or_a_hang_costs_only_its_own_step(forking, monkeypatch):
    monkeypatch.setattr(worker, "SECONDS_FOR_A_STEP", 2)
    steps = [partial(pid_after, 0.05)] * 12
    steps[0], steps[5], steps[6] = partial(time.sleep, 100), partial(os._exit, 3), partial(os._exit, 4)
    errors = {n: str(outcome) for n, outcome in enumerate(outcomes_of(steps, 3)) if not isinstance(outcome, int)}
    assert errors == {
        0: "did not finish in 2 s",
        5: "the process crashed: status 3",
        6: "the process crashed: status 4",
    }


def test_a_process_whose_gpu_has_faulted_takes_no_more_steps(forking):
    before, spoilt, after, later = outcomes_of([os.getpid, spoil, os.getpid, os.getpid], 1)
    assert before == spoilt != after == later


def use_gpu(monkeypatch, free_gib, cores=16, host_gib=128):
    monkeypatch.setattr(capacity, "cores", lambda: cores)
    monkeypatch.setattr(capacity, "_host_bytes", lambda: host_gib * GIB)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (int(free_gib * GIB), 80 * GIB))


@pytest.mark.parametrize(
    ("free_gib", "host_gib", "most", "workers"),
    [(78, 128, None, 16), (78, 128, 5, 5), (78, 16, None, 5), (23, 128, None, 11), (7.5, 128, 16, 3), (1, 2, None, 1)],
)
def test_the_workers_fit_in_the_free_memory(monkeypatch, free_gib, host_gib, most, workers):
    use_gpu(monkeypatch, free_gib, host_gib=host_gib)
    room = capacity.of(ON_GPU, most)
    assert (room.workers, room.fraction(1)) == (workers, 1)
    for count in range(2, workers + 1):
        assert 1 <= room.fraction(count) * 80 <= free_gib / count - 0.99


def test_a_container_has_less_memory_than_its_machine(monkeypatch, tmp_path):
    monkeypatch.setattr(capacity, "_CONTAINER_LIMIT", tmp_path / "memory.max")
    installed = capacity._host_bytes()
    for text, expected in (("max\n", installed), ("1000\n", 1000)):
        (tmp_path / "memory.max").write_text(text)
        assert capacity._host_bytes() == expected


def needs(trial, gib, log, error=0.5):
    with open(log, "a") as file:
        print(gib, file=file)
    if gib > float(os.environ["FRACTION"]) * 80:
        raise torch.OutOfMemoryError("out of memory")
    trial.within(error)


def test_large_cases_wait_for_a_larger_share_and_keep_their_place(forking, monkeypatch, tmp_path):
    use_gpu(monkeypatch, 20, cores=4)  # shares of 4 GiB, of 9, and the whole
    cases, log, run_on_cpu, cpu = Cases("softmax"), tmp_path / "log", suite.run, torch.device("cpu")
    site = checks.dispatch.site_of(cpu)
    for gib in (100, 15, 1, 8, 2, 7):
        cases.add(needs, gib=gib, log=log, error=2 if gib == 2 else 0.5)
    monkeypatch.setattr(suite, "CASES", tuple(cases))
    monkeypatch.setattr(suite, "run", lambda case, device: run_on_cpu(case, cpu))
    monkeypatch.setattr(checks.dispatch, "site_of", lambda device: site)
    monkeypatch.setattr(torch.cuda, "set_device", id)
    monkeypatch.setattr(torch.cuda, "synchronize", id)
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", lambda x: os.environ.update(FRACTION=str(x)))
    heard = []
    run = runner.run(plan.Plan([ON_GPU], ["softmax"], False, {}), lambda _, results, whole: heard.append(whole))
    (series,) = run["series"]
    assert [result["case"] for result in series["results"]] == [case.name for case in cases]
    assert [r["status"] for r in series["results"]] == ["skipped", "passed", "passed", "passed", "failed", "passed"]
    assert sorted(map(int, log.read_text().split())) == [1, 2, 7, 7, 8, 8, 15, 15, 15, 100, 100, 100]
    assert heard == [[]] * 5 + [series["results"]]
    assert run["complete"]


def allocates(trial, gib):
    torch.empty(int(gib * GIB), dtype=torch.uint8, device=trial.device)


def faults(trial):
    torch.zeros(1, device=trial.device)[torch.tensor([5], device=trial.device)].item()


def test_on_a_gpu_a_large_case_runs_and_a_fault_spoils_no_other(gpu, monkeypatch):
    cases = Cases("softmax")
    cases.add(faults)
    for share in (0.01, 0.6, 2, 0.02):
        cases.add(allocates, gib=share * torch.cuda.mem_get_info(gpu)[0] / GIB)
    monkeypatch.setattr(suite, "CASES", tuple(cases))
    (series,) = runner.run(plan.Plan([ON_GPU], ["softmax"], False, {}), most_workers=2)["series"]
    assert [result["status"] for result in series["results"]] == ["failed", "passed", "passed", "skipped", "passed"]
