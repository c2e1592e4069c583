"""Mistakes in a launch that would make it hang."""

import socket


def test_slurms_task_count(lab):
    slurm = {"SLURM_NTASKS": "1", "SLURM_JOB_NAME": "x", "SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_NODEID": "0"}
    job = lab.train(start="popen", env=slurm).wait()
    assert "SLURM_NTASKS is 1, but Trainer(devices=3, num_nodes=1) needs 3" in job.output


def test_a_master_port_that_is_taken(lab):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        job = lab.train(start="popen", env={"MASTER_PORT": str(taken.getsockname()[1])}).wait()
    assert "LaunchError: The master port" in job.output and not lab.processes()


def test_a_stray_node_rank_is_refused(lab):
    job = lab.train(env={"NODE_RANK": "1"}).wait()
    assert job.status and "Run `unset NODE_RANK`" in job.output, job.output
