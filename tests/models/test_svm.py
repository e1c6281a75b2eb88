import numpy as np
import pytest
from consortium import Consortium
from sklearn.svm import SVC
from studies import patients, write_study


def test_it_reaches_scikit_learns_linear_svm(tmp_path):
    table, columns = patients(gaps=0), {"age": {"type": "number"}, "dose": {"type": "number"}}
    table[list(columns)] -= table[list(columns)].mean()
    training = {"rounds": 1, "local_epochs": 1500, "batch_size": 260, "optimizer": "sgd", "learning_rate": 0.5}
    study = write_study(
        tmp_path,
        table,
        data={"columns": columns},
        model={"type": "svm", "hidden": None},
        training=training | {"lr_decay": 0.997},
        evaluation={"test": 0, "repeats": 1},
    )
    weights = Consortium(study).weights("pooled")
    inputs = table[list(columns)] / table[list(columns)].std(ddof=0)
    reference = SVC(kernel="linear", C=1e3, tol=1e-6).fit(inputs, table["outcome"])
    found = np.append(weights["0.weight"], weights["0.bias"])
    assert found == pytest.approx(np.append(reference.coef_, reference.intercept_), abs=0.03)
