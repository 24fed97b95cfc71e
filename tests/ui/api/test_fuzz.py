import httpx
import pytest
import schemathesis
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import response_schema_conformance, status_code_conformance

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("mode", GenerationMode)
def test_no_request_from_the_description_crashes_the_server(script, url, mode):
    description = schemathesis.openapi.from_url(f"{url}/v1/openapi.json")
    model, statuses = httpx.get(f"{url}/v1/models").json()["data"][0]["id"], set()
    operations = [each.ok() for each in description.get_all_operations()]

    @given(st.one_of([each.as_strategy(generation_mode=mode) for each in operations if each.path != "/models"]))
    @settings(max_examples=25, phases=[Phase.generate])
    def call(case):
        if isinstance(case.body, dict):
            if isinstance(case.body.get("model"), str):
                case.body["model"] = model  # else all would end at 404
            if case.body.get("ignore_eos") is True or case.body.get("logit_bias") or case.body.get("response_format"):
                case.body["max_completion_tokens"] = 4
        checks = [not_a_server_error, status_code_conformance, response_schema_conformance]
        statuses.add(case.call_and_validate(base_url=f"{url}/v1", checks=checks, timeout=60).status_code)

    call()
    assert (200 if mode is GenerationMode.POSITIVE else 400) in statuses
