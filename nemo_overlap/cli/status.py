"""`nemo-overlap status`. Its imports wait until it runs, so that the other commands start quickly."""

import argparse
import json
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="a run's folder, or a folder of flight-recorder dumps")


def status(arguments: argparse.Namespace) -> int:
    """Show how a run is doing and, if it failed, which rank failed first."""
    from nemo_overlap.status.reading import read_status
    from nemo_overlap.status.text import as_text

    found = read_status(Path(arguments.path))
    print(json.dumps(found.to_dict(), indent=2) if arguments.json else as_text(found))
    return int(found.state == "failed")
