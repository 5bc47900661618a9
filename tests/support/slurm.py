"""A real Slurm with eight nodes on this machine.

It lives in namespaces of its own, with loopback as its only network: srun and torchrun listen on every interface that
they can see. Ending the first process ends all the others.

Each node claims 16 CPUs, and Slurm folds them onto those that this machine has: a task that asked for one gets one.
"""

import os
import shutil
import subprocess
from pathlib import Path

from tests.support.container import Containers
from tests.support.waiting import wait_for

NODES = [f"n{number}" for number in range(1, 9)]
PROGRAMS = ("slurmctld", "slurmd", "sbatch", "munged", "unshare", "nsenter", "ip", "sshd", "rsync", "cc")
FILES = ("include/slurm/spank.h", "lib/*/pmix2/lib/libpmix.so")  # in /usr
ENDED = ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT")
ENDS_WITH_US = ("setpriv", "--pdeathsig", "KILL")  # even if the tests are killed
SYSTEM_PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"

CONFIG = """\
ClusterName=test
SlurmctldHost=cluster(127.0.0.1)
SlurmUser=root
AuthInfo=socket={home}/munge.sock,cred_expire=8
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool-%n
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd-%n.pid
SlurmctldLogFile={home}/slurmctld.log
SlurmdLogFile={home}/slurmd-%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/affinity
PlugStackConfig={home}/plugstack.conf
TmpFS={home}/tmp-%n
TaskProlog={home}/prolog
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
MessageTimeout=60
MinJobAge=3600
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
GresTypes=gpu
NodeName=n[1-8] NodeHostname=cluster NodeAddr=127.0.0.1 Port=[17001-17008] CPUs=16 RealMemory=8000 Gres=gpu:8
PartitionName=all Nodes=n[1-8] Default=YES State=UP GraceTime=300
PartitionName=urgent Nodes=n[1-8] State=UP PriorityTier=2
"""

START = """\
ip link set lo up
ip address add 127.0.0.2/8 dev lo  # getaddrinfo ignores IPv4 where 127.0.0.1 is the only address
hostname cluster
mount --bind hosts /etc/hosts
mungekey --create --keyfile key
munged --force --key-file "$PWD/key" --socket "$PWD/munge.sock" --pid-file "$PWD/munge.pid" \\
    --log-file "$PWD/munge.log" --seed-file "$PWD/munge.seed"
slurmctld -c
for node in n1 n2 n3 n4 n5 n6 n7 n8; do mkdir tmp-$node; slurmd -N $node; done
while sleep 1; do :; done
"""

# There is no accounting database, so this asks the controller. NeMo-Run does not know the state COMPLETING.
SACCT = """echo 'JobID|JobName|State'; {squeue} -h -t all -j "$3" -o '%i|%j|%T' | sed 's/COMPLETING$/RUNNING/'"""


def why_unavailable():
    missing = [program for program in PROGRAMS if not shutil.which(program, path=SYSTEM_PATH)]
    missing += [Path(pattern).name for pattern in FILES if not any(Path("/usr").glob(pattern))]
    if missing:
        return f"needs {', '.join(missing)}; .ci/run names Debian's packages"
    if subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode:
        return "needs root, to make namespaces"
    return None


class Cluster:
    def __init__(self, home, driver):
        self.home, self.driver = Path(home), driver
        self.containers = Containers(self.home / "containers", always_mounted=[driver.folder, self.home / "prolog"])
        self._write_files()
        self._init = subprocess.Popen(
            [*ENDS_WITH_US, "unshare", "--net", "--uts", "--pid", "--mount-proc", "--kill-child", "bash", "-ec", START],
            cwd=home,
            env={"PATH": SYSTEM_PATH, "SLURM_CONF": str(self.home / "slurm.conf")},
        )
        enter = f"SLURM_CONF={home}/slurm.conf nsenter --target {self._init.pid} --net --uts"
        for program in ("sbatch", "scancel", "scontrol", "squeue", "sinfo", "srun"):
            call = f'{shutil.which(program)} "$@"'
            self._script(f"login/{program}", f'[ "$SLURM_JOB_ID" ] && exec {call}\n{enter} {call}')
        self._script("login/sacct", SACCT.format(squeue=self.home / "login/squeue"))
        self.login_path = f"{home}/login"
        try:
            self._wait(lambda: self.ask("sinfo", "-h", "-p", "all", "-t", "idle", "-o", "%D") == "8", "the nodes", 60)
        except BaseException:
            self.stop()
            raise

    def _write_files(self):
        (self.home / "slurm.conf").write_text(CONFIG.format(home=self.home))
        (self.home / "plugstack.conf").write_text(self.containers.plugstack)
        (self.home / "hosts").write_text(f"127.0.0.1 localhost cluster {' '.join(NODES)}\n")
        for index in range(8):
            (self.home / f"gpu{index}").touch()
        (self.home / "gres.conf").write_text(f"Name=gpu File={self.home}/gpu[0-7]\n")
        # Only tasks see the driver. The submitting side has none.
        self._script("prolog", "\n".join(f"echo export {name}={value}" for name, value in self.driver.env.items()))

    def _script(self, name, body):
        path = self.home / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(f"#!/bin/bash\n{body}\n")
        path.chmod(0o755)

    def _wait(self, condition, what, seconds):
        wait_for(lambda: self._init.poll() is not None or condition(), what, seconds)
        assert self._init.poll() is None, "the cluster died"

    def ask(self, program, *arguments, env=None):
        done = subprocess.run([self.home / "login" / program, *arguments], capture_output=True, text=True, env=env)
        return done.stdout.strip()

    def state(self, job_id):
        return self.ask("squeue", "-h", "-t", "all", "-j", job_id, "-o", "%T")

    def final_state(self, job_id):
        self._wait(lambda: self.state(job_id) in ENDED, f"job {job_id}", 400)
        return self.state(job_id)

    def while_running(self, job_id, condition):
        """Waits for a condition that the job must bring about before it ends."""
        self._wait(lambda: condition() or self.state(job_id) in ENDED, f"job {job_id} to get there", 400)
        assert condition(), f"job {job_id} ended too soon, as {self.state(job_id)}"

    def preempt(self):
        """Submits a short job that takes every node from the jobs that are running."""
        everything = ["--partition=urgent", f"--nodes={len(NODES)}", "--exclusive"]
        assert self.ask("sbatch", *everything, f"--chdir={self.home}", "--wrap=true")

    def last_job(self):
        return max(self.ask("squeue", "-h", "-t", "all", "-o", "%i").split(), key=int, default=None)

    def install(self, **gpu_by_node):
        """`everywhere="h100", n5="b200"`."""
        for node in NODES:
            self.driver.answer(gpu_by_node.get(node, gpu_by_node["everywhere"]), node)

    def stop(self):
        self._init.kill()
        self._init.wait()
        log = self.home / "slurmctld.log"
        print(log.read_text()[-4000:] if log.exists() else "slurmctld never started")  # shown beside a failure
