"""`tokenpace doctor`"""

import typer

from tokenpace.engine.units import format_size
from tokenpace.ui.cli.options import AsJson, EngineOptions
from tokenpace.ui.cli.output import print_json, print_table


def doctor(as_json: AsJson = False) -> None:
    """Show devices, versions, folders and problems. Exits with 1 if there is a problem."""
    from tokenpace.engine.doctor import diagnose

    with EngineOptions().open() as engine:
        report = diagnose(engine)
    if as_json:
        print_json(report)
    else:
        machine = report["machine"]
        devices = [
            (
                d["name"],
                f"{d['label']}: "
                + (f"unavailable, {d['unavailable']}" if d["unavailable"] else ", ".join(d["precisions"])),
            )
            for d in report["devices"]
        ]
        resources = [
            ("CPU", f"{machine['cpu']}, {machine['cores']} cores, {machine['os']}"),
            (
                "memory",
                f"{format_size(report['available_memory_bytes'])} free of {format_size(machine['memory_bytes'])}",
            ),
            ("budget", f"{format_size(report['memory_budget_bytes'])} for loaded models"),
            ("disk", f"{format_size(report['free_disk_bytes'])} free"),
        ]
        sections = {
            "Machine": resources,
            "Devices": devices,
            "Versions": list(report["versions"].items()),
            "Folders": list(report["folders"].items()),
            "Problems": [("", problem) for problem in report["problems"] or ["None found."]],
        }
        for title, rows in sections.items():
            print_table((title, ""), rows)
            print()
    if report["problems"]:
        raise typer.Exit(1)
