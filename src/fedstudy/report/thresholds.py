"""The risk from which a record is called a case, and where that came from."""

from fedstudy.report.view import View


def rule(view: View) -> str:
    """For two classes."""
    given = view.settings["evaluation"]["threshold"]
    corrected = [name for name, arm in view.arms.items() if arm.balance and arm.balance["prior_correction"]]
    if given == "youden":
        return (
            "Each model’s risk threshold is the one at which sensitivity plus specificity was highest (Youden’s index) "
            "on its validation rows or, where those give none, on its training rows. No test row had a say."
        )
    if given is not None:
        return f"The risk threshold is {given:g}, as the study sets it."
    if not corrected:
        return "The risk threshold is 0.5, since the study sets none."
    others = " For the other arms it is 0.5." if len(corrected) < len(view.arms) else ""
    return (
        f"The study sets no risk threshold. For {view.named(corrected)}, it is the risk that 0.5 on the balanced rows "
        f"becomes under the prior correction, so that the correction changes risks and no prediction.{others}"
    )
