import shutil
import subprocess

from tests.support.commands import ROOT


def commit_with_workspace(folder):
    """Makes the folder a user's git repository, with examples/workspace.py as it is."""
    folder.mkdir(exist_ok=True)
    shutil.copy(ROOT / "examples/workspace.py", folder)
    for git in ("init -q", "add .", "-c user.name=test -c user.email=test@localhost commit -qm test"):
        subprocess.run(["git", *git.split()], cwd=folder, check=True)
    return folder
