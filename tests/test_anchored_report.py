"""The report of `planner validate` has the errors after calibrating, as its screen does."""

from planner.studies.accuracy.result import AnchoredScore, Validation
from planner.studies.accuracy.scoring import score
from planner.views.report.pages import validate_report


def test_the_report_has_the_errors_after_calibrating():
    anchored = AnchoredScore(2, "same family", 9, 0.08, 0.11, 0.13, 0.16, 0.8, 0.6)
    report = validate_report(Validation(score([]), None, 0, [], anchored=[anchored]))
    (panel,) = report.sections["Predicted against measured"]
    assert panel.table.rows == [["2 runs", "same family", "8.0% (13.0%)", "11.0% (16.0%)", "80.0%", "60%"]]
