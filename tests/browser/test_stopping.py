import re

import pytest
from processes import interrupted, started


@pytest.mark.thorough
def test_ctrl_c_stops_the_dashboard_in_the_middle_of_a_search(context):
    with started("dashboard", "--port", "0") as process, context.new_page() as page:
        page.goto(re.search(r"http://127\.0\.0\.1:\d+/", process.stdout.readline())[0])
        page.get_by_role("link", name="Search", exact=True).click()
        page.get_by_role("button", name="Run a search").click()
        page.get_by_role("button", name="Stop").wait_for()
        assert interrupted(process) == (0, "")
