"""What the cluster runs for a submitted job: the command, once its packages are known to do."""

import sys

from raysod.errors import BAD_INPUT, InputError
from raysod.pipelines import parcel

if __name__ == "__main__":
    parcel.set_up()
    if unmet := list(parcel.unmet_requirements()):
        print(f"Error: {InputError(*unmet)}", file=sys.stderr)
        sys.exit(BAD_INPUT)

    from raysod.cli.main import main

    main(["unpack"])
