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


def followed(table):
    """The same patients, from admission until death or the last contact. The sicker ones get a drug that helps."""
    count, grade = len(table), table["nyha"].map({"I": 0, "II": 1, "III": 2, "IV": 3}).to_numpy(float)
    frailty = (table["age"].to_numpy(float) - 72) / 20 - (table["ejection_fraction"].to_numpy(float) - 42) / 30
    frailty += 0.4 * grade
    treated = rng.logistic(size=count) < frailty - 0.6
    death, contact = rng.exponential(2_500 * np.exp(0.4 * treated - frailty)), rng.uniform(200, 1_800, count)
    admitted = pd.Timestamp("2018-01-01") + pd.to_timedelta(rng.integers(700, size=count), "D")
    return table.drop(columns="readmitted").assign(
        drug=np.where(treated, "yes", "no"),
        admission_date=admitted,
        last_seen=admitted + pd.to_timedelta(np.minimum(death, contact).round(), "D"),
        status=np.where(death <= contact, "dead", "alive"),
    )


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
    followed(everyone).to_csv(DATA / "follow_up.csv", index=False)


if __name__ == "__main__":
    main()
