"""`tokenpace doctor`"""

import typer

from tokenpace.engine.core.units import format_size
from tokenpace.ui.cli.options import AsJson, EndpointOption, EngineOptions
from tokenpace.ui.cli.output import print_json, print_table, print_text


def doctor(as_json: AsJson = False, endpoint: EndpointOption = None) -> None:
    """Show devices, endpoints, versions, folders and problems. Exits with 1 if there is a problem."""
    from tokenpace.engine.doctor import diagnose

    with EngineOptions(endpoint=endpoint).open() as engine:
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
        endpoints = [
            (
                e["name"],
                f"{e['url']}, "
                + (f"key from {e['key_env']}: " if e["key_env"] else "no key: ")
                + (", ".join(e["models"] or ()) or "no models listed"),
            )
            for e in report["endpoints"]
        ]
        sections = {
            "Machine": resources,
            "Devices": devices,
            **({"Endpoints": endpoints} if endpoints else {}),
            "Matrix products": list(report["kernels"].items()),
            "Versions": list(report["versions"].items()),
            "Folders": list(report["folders"].items()),
            "Problems": [("", problem) for problem in report["problems"] or ["None found."]],
        }
        for title, rows in sections.items():
            print_table((title, ""), rows)
            print_text("\n")
    if report["problems"]:
        raise typer.Exit(1)
