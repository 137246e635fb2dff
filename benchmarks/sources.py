"""The sources of the public datasets, and the file format that the benchmarks expect."""

from typing import NamedTuple

_FORMAT_INSTRUCTIONS = (
    "Save each as NAME.csv.gz in the directory that BENCHMARK_DATA names: UTF-8, a header, rows "
    "in their published order, empty cells for missing values, and the class last, named `class`."
)


class DatasetSource(NamedTuple):
    row_count: int
    credit: str
    location: str


_UCI = "UCI Machine Learning Repository, "
_JARA_REPOSITORY = (
    "GitHub Raul-PerezR/Inference-Recursive-Classification-FuzzyRules, with a column `fold`"
)
_BALDI_CREDIT = "Baldi, Sadowski and Whiteson"
_CORTEZ_CREDIT = "Cortez and others"

DATASET_SOURCES = {
    "adult": DatasetSource(
        48_842, "Becker and Kohavi", _UCI + "Adult: train, then test without trailing periods"
    ),
    "airline_satisfaction": DatasetSource(
        129_880,
        "John D; cleaned by T. J. Klein",
        "Kaggle, Airline Passenger Satisfaction: train, then test, without the ids",
    ),
    "amazon_access": DatasetSource(
        32_769, "Amazon", "Kaggle, Amazon Employee Access: train.csv, with the codes as text"
    ),
    "bank_marketing": DatasetSource(45_211, "Moro, Laureano and Cortez", _UCI + "bank-full.csv"),
    "caravan": DatasetSource(5822, "van der Putten and van Someren", "CRAN ISLR, Caravan"),
    "census_keel": DatasetSource(
        142_521, "US Census Bureau", _UCI + "Census-Income (KDD), complete rows"
    ),
    "covtype": DatasetSource(581_012, "Blackard, Dean and Anderson", _UCI + "Covertype"),
    "credit_scoring": DatasetSource(4454, "Belanche and Sanchez", "CRAN modeldata, credit_data"),
    "diabetes_390": DatasetSource(390, "Schorling; edited by Hoyt", "GitHub rehoyt/Workshops"),
    "dna": DatasetSource(3186, "Towell, Noordewier and Shavlik", "CRAN mlbench, DNA"),
    "electricity": DatasetSource(45_312, "Harries", "MOA's normalized version"),
    "fars": DatasetSource(100_968, "US NHTSA", "KEEL repository, fars"),
    "folds/magic": DatasetSource(19_020, "Jara, González and Pérez", _JARA_REPOSITORY),
    "folds/shuttle": DatasetSource(57_999, "Jara, González and Pérez", _JARA_REPOSITORY),
    "higgs_26k": DatasetSource(25_970, _BALDI_CREDIT, _UCI + "a sample of HIGGS"),
    "house_votes": DatasetSource(435, "Schlimmer", _UCI + "Congressional Voting Records"),
    "ilpd": DatasetSource(583, "Ramana and Venkateswarlu", _UCI + "ILPD"),
    "insurance_fraud": DatasetSource(
        15_420, "Angoss; Pyle", "fraud_oracle.csv, without PolicyNumber"
    ),
    "jm1": DatasetSource(
        10_878, "NASA Metrics Data Program", "GitHub klainfo/NASADefectDataset, MDP/JM1.arff"
    ),
    "kddcup99_10pct_dos_vs_normal": DatasetSource(
        488_736, "Stolfo and others", "KDD Cup 1999, the 10% file: DOS attacks against normal"
    ),
    "kr_vs_kp": DatasetSource(3196, "Shapiro", _UCI + "Chess (King-Rook vs. King-Pawn)"),
    "led24": DatasetSource(3200, "Breiman and others", "PMLB, led24"),
    "letter": DatasetSource(20_000, "Slate and Frey", _UCI + "Letter Recognition"),
    "leukemia_golub": DatasetSource(
        72, "Golub and others", "GitHub ramhiser/datamicroarray, golub.RData"
    ),
    "magic": DatasetSource(19_020, "Bock and Savicky", _UCI + "MAGIC Gamma Telescope"),
    "mushroom": DatasetSource(8124, "Schlimmer", _UCI + "Mushroom"),
    "noaa_weather": DatasetSource(
        18_159, "NOAA; Elwell and Polikar", "GitHub scikit-multiflow/streaming-datasets, weather"
    ),
    "penbased": DatasetSource(10_992, "Alpaydin and Alimoglu", "KEEL repository, penbased"),
    "penguins": DatasetSource(344, "Gorman, Horst and Hill", "GitHub allisonhorst/palmerpenguins"),
    "phishing": DatasetSource(
        11_055, "Mohammad, Thabtah and McCluskey", _UCI + "Phishing Websites"
    ),
    "phoneme": DatasetSource(5404, "The ELENA project", "GitHub jbrownlee/Datasets, phoneme.csv"),
    "pima": DatasetSource(
        768, "Smith and others", "GitHub jbrownlee/Datasets, pima-indians-diabetes.csv"
    ),
    "readmission": DatasetSource(
        69_990,
        "Strack and others",
        _UCI + "Diabetes 130-US Hospitals: first stays without deaths and hospice, "
        "codes as text, and readmission within 30 days as class",
    ),
    "satimage": DatasetSource(
        6435, "Srinivasan", _UCI + "Statlog (Landsat Satellite): train, then test"
    ),
    "segment": DatasetSource(2310, "University of Massachusetts", _UCI + "Image Segmentation"),
    "semeion": DatasetSource(
        1593, "Semeion Research Center", _UCI + "Semeion, with the digit as class"
    ),
    "shuttle": DatasetSource(58_000, "Catlett; NASA", "CRAN mlbench, Shuttle"),
    "spambase": DatasetSource(4601, "Hopkins and others", _UCI + "Spambase"),
    "spect": DatasetSource(
        267, "Cios, Kurgan and Goodenday", _UCI + "SPECT Heart: train, then test"
    ),
    "susy_10k": DatasetSource(10_000, _BALDI_CREDIT, _UCI + "a sample of SUSY"),
    "telco_churn": DatasetSource(
        7043, "IBM", "GitHub IBM/telco-customer-churn-on-icp4d, without customerID"
    ),
    "wbcd": DatasetSource(
        683, "Wolberg", _UCI + "Breast Cancer Wisconsin (Original), complete rows"
    ),
    "wdbc": DatasetSource(569, "Wolberg, Street and Mangasarian", _UCI + "WDBC"),
    "winequality_red": DatasetSource(1599, _CORTEZ_CREDIT, _UCI + "Wine Quality"),
    "winequality_white": DatasetSource(4898, _CORTEZ_CREDIT, _UCI + "Wine Quality"),
}


def format_download_instructions(*names: str) -> str:
    lines = []
    for name in names:
        source = DATASET_SOURCES[name]
        lines.append(f"  {name}: {source.location}; {source.row_count:,} rows ({source.credit})")
    return "\n".join([*lines, _FORMAT_INSTRUCTIONS])
