"""`metrics`."""

from argparse import Namespace

from devhook.cli.options import open_leniently
from devhook.cli.printing import print_json
from devhook.errors import DONE, BadInput
from devhook.linux.files import write_atomically


def run(options: Namespace) -> int:
    from devhook.metrics import output
    from devhook.metrics.collector import DeviceCollector

    if options.json and (options.listen or options.textfile):
        raise BadInput("--json prints, and so does not go with --listen or --textfile")
    collector = DeviceCollector(lambda: open_leniently(options), options.host is None, options.idle_watts)
    if options.listen:
        # Now, so that bad input stops the server, and no module is left to load after an upgrade.
        output.as_text(collector)
        output.listen(collector, options.listen).serve_forever()
    elif options.textfile:
        write_atomically(options.textfile, output.as_text(collector))
    elif options.json:
        print_json(output.as_json(collector))
    else:
        print(output.as_text(collector), end="")
    return DONE
