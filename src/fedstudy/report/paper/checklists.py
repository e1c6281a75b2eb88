"""TRIPOD+AI (Collins et al. 2024) and CLAIM (Tejani et al. 2024), by number and in this project's own short words."""

from typing import NamedTuple


class Item(NamedTuple):
    number: str
    topic: str
    facts: str = ""  # what the study can say: names of `Facts`' methods
    about: str = ""  # the key of [about] that holds what only the authors know


class Checklist(NamedTuple):
    name: str
    source: str
    items: list[Item]


TRIPOD = Checklist(
    "TRIPOD+AI",
    "Collins et al., BMJ 2024;385:e078378",
    [
        Item("1", "A title with the kind of study, the patients and the outcome", about="title"),
        Item("2", "The abstract", about="abstract"),
        Item("3a", "Clinical context and earlier models", about="background"),
        Item("3b", "Who the model is for, and its place in care", about="intended_use"),
        Item("3c", "Known inequalities in health", about="inequalities"),
        Item("4", "Aims", about="aim"),
        Item("5a", "Where the data come from", "sites", "data_sources"),
        Item("5b", "When they were collected", about="dates"),
        Item("6a", "Setting and centres", "centres", "setting"),
        Item("6b", "Who was eligible", about="eligibility"),
        Item("6c", "Treatments given", about="treatments"),
        Item("7", "Cleaning and quality checks", "curation"),
        Item("8a", "What the outcome is, and when it is known", "outcome", "outcome"),
        Item("8b", "Who judged the outcome", about="assessors"),
        Item("8c", "Blinding of those who judged it", about="blinding"),
        Item("9a", "Why these predictors", about="predictor_choice"),
        Item("9b", "What each predictor is, and how it was measured", "predictors", "predictors"),
        Item("9c", "Who judged the predictors", about="predictor_assessors"),
        Item("10", "Why the sample is large enough", "events", "sample_size"),
        Item("11", "Gaps, and records left out", "gaps records"),
        Item("12a", "Use of the data for training and testing", "splits"),
        Item("12b", "Coding and scaling of predictors", "preprocessing"),
        Item(
            "12c", "The model, its fitting and its tuning", "model training choice tuning analyses", "model_rationale"
        ),
        Item("12d", "Allowing for differences between centres", "arms by_site"),
        Item("12e", "Measures of performance, and comparisons", "metrics statistics"),
        Item("12f", "Updating after evaluation", "updating"),
        Item("12g", "How predictions were computed", "predictions"),
        Item("13", "Handling of unequal classes", "balancing"),
        Item("14", "Steps towards fairness", "subgroups", "fairness"),
        Item("15", "What the model puts out", "output threshold"),
        Item("16", "How test data differ from training data", "external", "differences"),
        Item("17", "Ethics and consent", about="ethics"),
        Item("18a", "Funding", about="funding"),
        Item("18b", "Competing interests", about="conflicts"),
        Item("18c", "Where the protocol is", about="protocol"),
        Item("18d", "Registration", about="registration"),
        Item("18e", "Access to the data", about="data_sharing"),
        Item("18f", "Access to the code", "software", "code_sharing"),
        Item("19", "Patients’ and the public’s part in the study", about="involvement"),
        Item("20a", "Flow of patients", "flow"),
        Item("20b", "The patients’ characteristics", "characteristics"),
        Item("20c", "Test patients beside training patients", "comparability"),
        Item("21", "Numbers in each analysis", "numbers events"),
        Item("22", "The full model, and who may use it", "saved", "model_sharing"),
        Item("23a", "Performance with intervals, also in subgroups", "performance"),
        Item("23b", "Performance across centres", "by_site"),
        Item("24", "Results of updating", "updating"),
        Item("25", "Interpretation", about="interpretation"),
        Item("26", "Limitations", "cautions", "limitations"),
        Item("27a", "Poor or absent inputs in use", "inputs", "input_quality"),
        Item("27b", "What users must do and know", about="users"),
        Item("27c", "Further research", about="next_steps"),
    ],
)

CLAIM = Checklist(
    "CLAIM",
    "Tejani et al., Radiology: Artificial Intelligence 2024;6(4):e240300",
    [
        Item("1", "A title that names the AI method", about="title"),
        Item("2", "The abstract", about="abstract"),
        Item("3", "Background, and the model’s clinical role", about="background"),
        Item("4", "Aims and hypotheses", about="aim"),
        Item("5", "Whether data were collected for the study, or before it", about="design"),
        Item("6", "What the study sets out to build or test", "outcome arms"),
        Item("7", "Where the images come from", "sites", "data_sources"),
        Item("8", "Who was eligible", about="eligibility"),
        Item("9", "Preparation of the images", "preprocessing"),
        Item("10", "Choice of images or regions", about="image_choice"),
        Item("11", "Removal of identifying details", about="deidentification"),
        Item("12", "Missing or unusable data", "records"),
        Item("13", "How the images were acquired", about="acquisition"),
        Item("14", "How the true outcome was established", "outcome", "outcome"),
        Item("15", "Why that is the right reference", about="reference_rationale"),
        Item("16", "Who labelled the images", about="assessors"),
        Item("17", "How test images were labelled", about="test_labels"),
        Item("18", "Agreement between and within raters", about="agreement"),
        Item("19", "Division into training, validation and test", "splits"),
        Item("20", "The unit that is kept within one part", "disjoint"),
        Item("21", "The sample size that was aimed for", "numbers", "sample_size"),
        Item("22", "The network", "frozen model predictors output"),
        Item("23", "Software", "software"),
        Item("24", "Starting weights", "frozen model"),
        Item("25", "Training", "training balancing"),
        Item("26", "Choice of the final model", "choice tuning"),
        Item("27", "Ensembles", "ensembles"),
        Item("28", "Measures of performance", "metrics"),
        Item("29", "Tests and uncertainty", "statistics analyses"),
        Item("30", "Checks of robustness", "robustness"),
        Item("31", "Explanation of the model", "explained"),
        Item("32", "Testing at the sites that trained", "internal"),
        Item("33", "Testing elsewhere", "external"),
        Item("34", "Registration", about="registration"),
        Item("35", "Flow of patients and images", "flow"),
        Item("36", "The patients’ characteristics", "characteristics"),
        Item("37", "Performance with its uncertainty", "performance"),
        Item("38", "Diagnostic accuracy", "accuracy"),
        Item("39", "The images on which the model erred", "misses", "failures"),
        Item("40", "Limitations", "cautions", "limitations"),
        Item("41", "What follows for practice", about="intended_use"),
        Item("42", "Where the protocol is", about="protocol"),
        Item("43", "Access to code, model and data", "saved", "data_sharing"),
        Item("44", "Funding", about="funding"),
    ],
)

CHECKLISTS = {checklist.name: checklist for checklist in (TRIPOD, CLAIM)}
