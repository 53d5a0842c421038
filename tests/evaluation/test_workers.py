import json
import multiprocessing
import socket
import subprocess
import sys
import time
from contextlib import ExitStack

import pytest

import kneron_mdl as km
from kneron_mdl.evaluation import batches, evaluate
from tests.cli.models import COLOURS, save_colour


@pytest.fixture
def score(classifier, folders):
    for number in range(60):
        save_colour(folders / f"green/more{number}.png", (4 * number, 130, 250 - 4 * number))
    (folders / "blue/empty.png").touch()
    (folders / "blue/gone.png").symlink_to("nowhere")
    return lambda **options: evaluate(classifier, folders, labels=list(COLOURS), **options)


def test_all_cores_give_the_same_report(score, monkeypatch):
    monkeypatch.setattr(batches, "usable_cores", lambda: 2)
    monkeypatch.setattr(batches, "_WORTH_PROCESSES_SECONDS", 0)
    workers = set()
    report = score(progress=lambda *_: workers.update(multiprocessing.active_children()))
    assert len(workers) == 2
    assert report == score(jobs=1)


def test_a_lost_process_is_an_error_and_the_run_resumes(score):
    def kill_one(stage, done, total):
        if done == 1:
            victim = multiprocessing.active_children()[0]
            victim.kill()
            victim.join()

    with pytest.raises(km.DeviceError, match="resume"):
        score(jobs=2, progress=kill_one)
    resumed = score(jobs=1)
    assert resumed["resumed"] > 0
    assert resumed | {"resumed": 0} == score(jobs=1)


@pytest.fixture
def cluster(tmp_path):
    """A scheduler and two workers, as processes on loopback."""
    contact = tmp_path / "scheduler.json"
    common = ["--host", "127.0.0.1", "--no-dashboard", "--scheduler-file", contact]

    def start(module, *arguments):
        command = [sys.executable, "-m", f"distributed.cli.{module}", *common, *arguments]
        process = stack.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL))
        stack.callback(process.kill)
        return process

    with ExitStack() as stack:
        scheduler = start("dask_scheduler", "--port", "0", "--dashboard-address", "127.0.0.1:0")
        options = "--no-nanny", "--nthreads", "1", "--local-directory", tmp_path
        workers = [start("dask_worker", *options) for _ in range(2)]
        while not contact.exists() or not contact.read_text().rstrip().endswith("}"):
            assert scheduler.poll() is None
            time.sleep(0.1)
        yield json.loads(contact.read_text())["address"], workers


def test_a_cluster_that_loses_a_worker_gives_the_same_results(score, cluster, tmp_path):
    from distributed import Client

    def count_arriving_models(dask_worker):
        """Every model that is unpickled in this worker, by whatever route it came."""
        from kneron_mdl.evaluation.scorer import Task

        def arrive(task, state):
            dask_worker.models.append(task)
            vars(task).update(state)

        dask_worker.models = []
        Task.__setstate__ = arrive

    address, workers = cluster
    with Client(address, set_as_default=False) as client:
        client.wait_for_workers(2, timeout=120)

        client.run(count_arriving_models)

        def models_received():
            return list(client.run(lambda dask_worker: len(dask_worker.models)).values())

        def kill_midway(stage, done, total):
            if done == total // 2:
                executed = client.run(lambda dask_worker: dask_worker.state.executed_count)
                assert len(executed) == 2
                assert min(executed.values()) > 0
                assert models_received() == [1, 1]
                workers[0].kill()

        remote, local = tmp_path / "remote", tmp_path / "local"
        report = score(scheduler=address, progress=kill_midway, out=remote, save_outputs=True)
        assert models_received() == [1]
        assert "kneron" not in str(client.run(lambda dask_worker: list(dask_worker.plugins)))
    assert report == score(jobs=1, out=local)
    assert (remote / "predictions.csv").read_bytes() == (local / "predictions.csv").read_bytes()
    assert len(list(remote.rglob("*.npz"))) == report["pictures"] == 80


def test_no_scheduler(score, monkeypatch):
    monkeypatch.setattr("kneron_mdl.evaluation.cluster.CONNECT_SECONDS", 0.2)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(km.DeviceError, match="no Dask scheduler"):
            score(scheduler=f"tcp://127.0.0.1:{deaf.getsockname()[1]}")
