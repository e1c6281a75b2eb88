"""Writes the tables in data/. Every patient in them is generated."""

from pathlib import Path

import numpy as np
import pandas as pd

DATA = Path(__file__).parent / "data"
rng = np.random.default_rng(0)


def patients(hospital, count, mean_age):
    age = rng.normal(mean_age, 11, count).clip(30, 99).round()
    ejection = rng.normal(42, 12, count).clip(10, 70).round()
    creatinine = rng.lognormal(4.65, 0.3, count).round()
    sodium = rng.normal(138, 4, count).round()
    grade, diabetes = rng.choice(4, count, p=[0.15, 0.4, 0.3, 0.15]), rng.random(count) < 0.35
    odds = (age - 72) / 22 - (ejection - 42) / 18 + (creatinine - 110) / 55 - (sodium - 138) / 8
    odds += 0.6 * grade + 0.6 * diabetes - 2.3
    table = pd.DataFrame(
        {
            "hospital": hospital,
            "age": age,
            "sex": rng.choice(["female", "male"], count),
            "ejection_fraction": ejection,
            "creatinine": np.where(rng.random(count) < 0.08, np.nan, creatinine),
            "sodium": np.where(rng.random(count) < 0.05, np.nan, sodium),
            "nyha": np.array(["I", "II", "III", "IV"])[grade],
            "diabetes": np.where(diabetes, "yes", "no"),
            "readmitted": np.where(rng.logistic(size=count) < odds, "yes", "no"),
        }
    )
    return table.convert_dtypes()


def main():
    hospitals = {"city": (520, 70), "valley": (210, 75), "lakeside": (130, 73), "island": (90, 78)}
    everyone = pd.concat(patients(name, *shape) for name, shape in hospitals.items())
    everyone.to_csv(DATA / "admissions.csv", index=False)
    own = {name: table.drop(columns="hospital") for name, table in everyone.groupby("hospital")}
    for name in ("city", "island"):
        own[name].to_csv(DATA / f"{name}.csv", index=False)

    # As a German hospital might keep it.
    lakeside = own["lakeside"].assign(
        sex=lambda table: table["sex"].map({"female": "w", "male": "m"}),
        creatinine=lambda table: (table["creatinine"] / 88.4).round(2).fillna(-1),
        readmitted=lambda table: table["readmitted"].map({"no": 0, "yes": 1}),
    )
    names = {"age": "Alter", "sex": "Geschlecht", "ejection_fraction": "LVEF", "creatinine": "Kreatinin"}
    lakeside = lakeside.drop(columns="sodium").rename(columns=names | {"readmitted": "Wiederaufnahme"})
    lakeside.to_csv(DATA / "lakeside.csv", index=False, sep=";", decimal=",")
    patients("city", 8, 72).drop(columns=["hospital", "readmitted"]).to_csv(DATA / "new_patients.csv", index=False)


if __name__ == "__main__":
    main()
