"""python -m rlloop.train env=pendulum"""

import sys

from rlloop.commands.cli import command
from rlloop.commands.job import JobFailed
from rlloop.commands.launch import launch


def main() -> None:
    with command():
        try:
            launch(sys.argv[1:])
        except JobFailed as failure:
            fault = failure.__cause__ or failure
        else:
            return
        raise fault


if __name__ == "__main__":
    main()
