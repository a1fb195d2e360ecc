import re
from pathlib import Path

from nnexport.results.records import Report


def test_every_field_of_the_report_is_documented():
    schema = Report.model_json_schema()
    fields = {name for record in (schema, *schema["$defs"].values()) for name in record["properties"]}
    page = (Path(__file__).parents[2] / "docs" / "report-format.md").read_text(encoding="utf-8")
    assert fields - set(re.findall(r"`(\w+)`", page)) == set()
