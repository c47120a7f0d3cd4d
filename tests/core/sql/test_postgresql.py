import random
import re

import pytest

from streamdq.core.sql.functions import FUNCTIONS_BY_NAME
from tests.conftest import skip_if_unavailable
from tests.core.sql.differential import compare_expressions, compare_operator_chains
from tests.core.sql.generator import TEMPLATES
from tests.services.postgresql import run_postgresql


@pytest.fixture(scope="module")
def postgresql():
    with skip_if_unavailable(run_postgresql()) as url:
        yield url


def test_random_expressions_give_the_results_of_postgresql(postgresql):
    disagreements, counts = compare_expressions(postgresql, 600, seed=0)
    assert disagreements == []
    assert min(counts["value"], counts["null"], counts["error"]) > 100


def test_operators_have_the_precedence_of_postgresql(postgresql):
    disagreements, compared_count = compare_operator_chains(postgresql, random.Random(0), 600)
    assert (disagreements, compared_count > 80) == ([], True)


def test_the_generator_calls_every_function():
    streamdq_templates = " ".join(template.partition(" => ")[0] for group in TEMPLATES.values() for template in group)
    function_names = {name for name, function in FUNCTIONS_BY_NAME.items() if function.usage and name.isidentifier()}
    assert function_names <= set(re.findall(r"(\w+)\(", streamdq_templates))
