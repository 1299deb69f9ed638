"""A stand-in for SLURM's commands, with its queue in a JSON file. A job starts only when a test says so.

Run as a script, this is one of the commands. It imports little, because a launch calls it often.
"""

import json
import os
import shlex
import sys

COMMANDS = ("sbatch", "squeue", "scontrol", "scancel", "srun", "sacct")
POLICY = (
    "\nsbatch: error: Batch job submission failed: Job violates accounting/QOS policy"
    " (job submit limit, user's size and/or time limits)"
)


def refusal(options, state):
    """A strict site has GPUs and features in the partition `gpu` alone, and takes no job there without a GPU."""
    if options.get("partition") == "nowhere":
        return "Batch job submission failed: Invalid partition name specified"
    if options.get("wckey", "ours") != "ours":
        return "Batch job submission failed: Invalid wckey specification"
    if int(options["time"]) > state.get("max_minutes", 10000):
        return f"QOSMaxWallDurationPerJobLimit{POLICY}"
    has_gpu = "gpu" in options.get("gres", "") or any("gpu" in name for name in options)
    if state.get("strict") and options.get("partition") == "gpu":
        return None if has_gpu else f"QOSMinGRES{POLICY}"
    if state.get("strict") and (has_gpu or {"constraint", "qos", "nodelist"} & options.keys()):
        return "Batch job submission failed: Requested node configuration is not available"
    return None


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        self._path = os.path.join(folder, "state.json")

    def install(self):
        """Returns the folder to put first on the PATH."""
        os.makedirs(self.folder)
        for name in COMMANDS:
            command = shlex.join([sys.executable, "-IS", __file__, str(self.folder), name])
            with open(os.path.join(self.folder, name), "w") as file:
                file.write(f'#!/bin/sh\nexec {command} "$@"\n')
                os.fchmod(file.fileno(), 0o755)
        config = {"MaxArraySize": 1001, "MaxJobCount": 10000, "GresTypes": "(null)"}
        self._save({"config": config, "submit_limit": 10000, "longest_queue": 0, "jobs": []})
        return self.folder

    def set_policy(self, **policy):
        """`max_minutes` is a QOS's, `name` makes this a remote cluster, and `strict` is as in `refusal`."""
        self._save(self.state() | policy)

    def configure(self, submit_limit=10000, **config):
        state = self.state()
        self._save(state | {"submit_limit": submit_limit, "config": state["config"] | config})

    def state(self):
        with open(self._path) as file:
            return json.load(file)

    def _save(self, state):
        with open(self._path, "w") as file:
            json.dump(state, file)

    def submitted(self, role=""):
        """Every job and array element so far, in order."""
        return [job for job in self.state()["jobs"] if job["options"]["job-name"].endswith(role)]

    def queue(self, role=""):
        return [job for job in self.submitted(role) if job["state"] in ("PENDING", "RUNNING")]

    def next_ready(self):
        """The latest job that may start, so that a missing dependency shows."""
        queue = self.queue()
        alive = {job["array"] for job in queue}

        def is_ready(job):
            conditions = job["options"].get("dependency", "afterany").split("?")
            return not job["options"].get("hold") and any(not alive & {*one.split(":")[1:]} for one in conditions)

        return next(filter(is_ready, reversed(queue)), None)

    def run(self, job, status=0):
        import subprocess

        self.set_state([job["id"]], "RUNNING")
        array, _, index = job["id"].partition("_")
        variables = {"SLURM_JOB_ID": array, "SLURM_JOB_NODELIST": "node"}
        if index:
            variables |= {"SLURM_ARRAY_JOB_ID": array, "SLURM_ARRAY_TASK_ID": index}
        result = subprocess.run(
            ["bash", "-c", job["script"]], env=os.environ | variables, capture_output=True, text=True, timeout=300
        )
        assert result.returncode == status, result.stdout + result.stderr
        self.set_state([job["id"]], "FAILED" if status else "COMPLETED")

    def set_state(self, ids, new_state):
        state = self.state()
        for job in state["jobs"]:
            if {job["id"], job["array"]} & {*ids}:
                job["state"] = new_state
        self._save(state)

    def sbatch(self, path):
        with open(path) as file:
            script = file.read()
        lines = [shlex.split(line)[1:] for line in script.splitlines() if line.startswith("#SBATCH")]
        options = {name[2:]: value or True for name, _, value in (word.partition("=") for (word,) in lines)}
        state = self.state()
        array = str(100 + len(state["jobs"]))
        size = int(options.get("array", "0-0").partition("%")[0].partition("-")[2]) + 1
        length = len(self.queue()) + size
        self.reach(options.get("clusters") or os.environ.get("SLURM_CLUSTERS"))
        if reason := refusal(options, state):
            sys.exit(f"sbatch: error: {reason}")
        if size > state["config"]["MaxArraySize"]:
            sys.exit("sbatch: error: Batch job submission failed: Invalid job array specification")
        if length > state["submit_limit"]:
            sys.exit(f"sbatch: error: QOSMaxSubmitJobPerUserLimit{POLICY}")
        for name in [f"{array}_{index}" for index in range(size)] if "array" in options else [array]:
            state["jobs"].append({"id": name, "array": array, "state": "PENDING", "options": options, "script": script})
        self._save(state | {"longest_queue": max(length, state["longest_queue"])})
        print("Submitted batch job", array, *(["on cluster", state["name"]] if "name" in state else []))

    def reach(self, name):
        if name != self.state().get("name"):
            sys.exit(f"the command went to the cluster {name}")

    def call(self, command, *arguments):
        if command in ("squeue", "scontrol", "scancel"):
            named = [word for word in arguments if word.startswith("--clusters=")]
            self.reach(named[0].partition("=")[2] if named else os.environ.get("SLURM_CLUSTERS"))
            arguments = [word for word in arguments if word not in named]
            if named and command == "squeue":
                print("CLUSTER:", self.state()["name"])
            if f"{command.upper()}_PARTITION" in os.environ:
                return  # No job is in the partition that the user's shell names.
        getattr(self, command)(*arguments)

    def squeue(self, *arguments):
        (layout,) = (argument.removeprefix("--format=") for argument in arguments if argument.startswith("--format="))
        for job in self.submitted() if "--states=all" in arguments else self.queue():
            line, reason = layout, "JobHeldUser" if job["options"].get("hold") else "None"
            for code, value in {
                "i": job["id"],
                "T": job["state"],
                "r": reason,
                "j": job["options"]["job-name"],
            }.items():
                line = line.replace(f"%{code}", value)
            print(line)

    def scontrol(self, action, subject, *changes):
        state = self.state()
        if (action, subject) == ("show", "config"):
            print("\n".join(f"{name:<24}= {value}" for name, value in state["config"].items()))
            return
        (job,) = (job for job in state["jobs"] if job["id"] == subject.removeprefix("jobid="))
        updates = {"update": dict(change.split("=", 1) for change in changes), "release": {"hold": False}}
        job["options"] |= updates[action]
        self._save(state)

    def scancel(self, *ids):
        self.set_state(ids, "CANCELLED")

    def srun(self, *arguments):
        os.execv(sys.executable, arguments[arguments.index(sys.executable) :])

    def sacct(self, *_arguments):
        sys.exit("Slurm accounting storage is disabled")


if __name__ == "__main__":
    Cluster(sys.argv[1]).call(*sys.argv[2:])
