"""The built-in data sets, all from the UCI Machine Learning Repository under CC BY 4.0.

- Adult, by B. Becker and R. Kohavi: does a person of the 1994 US census earn more than $50,000?
- Bank Marketing, by S. Moro, P. Rita and P. Cortez, doi:10.24432/C5K306: did a client who was called subscribe?
- Communities and Crime, by M. Redmond, doi:10.24432/C5PC8X: is violent crime above the median of the state?
"""

import io
from collections.abc import Callable
from dataclasses import dataclass
from importlib.resources import files

import pandas as pd

from lightning_fairmeta.datasets.download import RemoteFile

_BANK = RemoteFile(
    name="bank-additional-full.csv",
    sha256="74adfc578bf77a7ff4bb1ba4a9f8709d9e3c6907342959c2c8416847e0afb4d8",
    url="https://archive.ics.uci.edu/static/public/222/bank+marketing.zip",
    inner_archive="bank-additional.zip",
)
_COMMUNITIES = RemoteFile(
    name="CommViolPredUnnormalizedData.txt",
    sha256="383a9530b2802b4457986095b13af8f02a802a2504feaef45783f9c129e003f1",
    url="https://archive.ics.uci.edu/static/public/211/communities+and+crime+unnormalized.zip",
)
_COMMUNITIES_HEADER = """
    communityName state countyCode communityCode fold population householdsize racepctblack racePctWhite
    racePctAsian racePctHisp agePct12t21 agePct12t29 agePct16t24 agePct65up numbUrban pctUrban medIncome pctWWage
    pctWFarmSelf pctWInvInc pctWSocSec pctWPubAsst pctWRetire medFamInc perCapInc whitePerCap blackPerCap
    indianPerCap AsianPerCap OtherPerCap HispPerCap NumUnderPov PctPopUnderPov PctLess9thGrade PctNotHSGrad
    PctBSorMore PctUnemployed PctEmploy PctEmplManu PctEmplProfServ PctOccupManu PctOccupMgmtProf MalePctDivorce
    MalePctNevMarr FemalePctDiv TotalPctDiv PersPerFam PctFam2Par PctKids2Par PctYoungKids2Par PctTeen2Par
    PctWorkMomYoungKids PctWorkMom NumKidsBornNeverMar PctKidsBornNeverMar NumImmig PctImmigRecent PctImmigRec5
    PctImmigRec8 PctImmigRec10 PctRecentImmig PctRecImmig5 PctRecImmig8 PctRecImmig10 PctSpeakEnglOnly
    PctNotSpeakEnglWell PctLargHouseFam PctLargHouseOccup PersPerOccupHous PersPerOwnOccHous PersPerRentOccHous
    PctPersOwnOccup PctPersDenseHous PctHousLess3BR MedNumBR HousVacant PctHousOccup PctHousOwnOcc PctVacantBoarded
    PctVacMore6Mos MedYrHousBuilt PctHousNoPhone PctWOFullPlumb OwnOccLowQuart OwnOccMedVal OwnOccHiQuart
    OwnOccQrange RentLowQ RentMedian RentHighQ RentQrange MedRent MedRentPctHousInc MedOwnCostPctInc
    MedOwnCostPctIncNoMtg NumInShelters NumStreet PctForeignBorn PctBornSameState PctSameHouse85 PctSameCity85
    PctSameState85 LemasSwornFT LemasSwFTPerPop LemasSwFTFieldOps LemasSwFTFieldPerPop LemasTotalReq
    LemasTotReqPerPop PolicReqPerOffic PolicPerPop RacialMatchCommPol PctPolicWhite PctPolicBlack PctPolicHisp
    PctPolicAsian PctPolicMinor OfficAssgnDrugUnits NumKindsDrugsSeiz PolicAveOTWorked LandArea PopDens
    PctUsePubTrans PolicCars PolicOperBudg LemasPctPolicOnPatr LemasGangUnitDeploy LemasPctOfficDrugUn
    PolicBudgPerPop murders murdPerPop rapes rapesPerPop robberies robbPerPop assaults assaultPerPop burglaries
    burglPerPop larcenies larcPerPop autoTheft autoTheftPerPop arsons arsonsPerPop ViolentCrimesPerPop nonViolPerPop
"""
_ADULT_HEADER = """
    age workclass fnlwgt education education-num marital-status occupation relationship race sex capital-gain
    capital-loss hours-per-week country income
"""


@dataclass(frozen=True)
class BuiltIn:
    """A table with the roles of its columns.

    Attributes:
        protected: Columns that reveal each other. While one of them is protected, none is a feature.
        remote: The file that ``load`` needs, where the package does not hold it.
    """

    load: Callable[[], pd.DataFrame]
    task: tuple[str, ...]
    target: str
    positive: str
    sensitive: str
    protected: tuple[str, ...] = ()
    remote: RemoteFile | None = None


def read_adult(*parts: str) -> pd.DataFrame:
    """Read the publisher's ``"data"`` or ``"test"`` file, or by default both, without the survey weight."""
    options = {"names": _ADULT_HEADER.split(), "skipinitialspace": True, "na_values": "?", "comment": "|"}
    packed = [(files(__package__) / "adult" / f"adult.{part}.xz").read_bytes() for part in parts or ("data", "test")]
    table = pd.concat(
        [pd.read_csv(io.BytesIO(part), compression="xz", **options) for part in packed], ignore_index=True
    )
    return table.assign(income=table["income"].str.rstrip(".")).drop(columns="fnlwgt")


def _read_occupations() -> pd.DataFrame:
    return read_adult().drop(columns="country").dropna(subset="occupation")


def _read_bank() -> pd.DataFrame:
    # ``duration`` is known only after the call. It stays, as in the PDFM paper.
    table = pd.read_csv(_BANK.fetch(), sep=";")
    return table.assign(married=table["marital"].eq("married").map({True: "married", False: "not married"}))


def _read_communities() -> pd.DataFrame:
    columns = _COMMUNITIES_HEADER.split()
    races = ["racepctblack", "racePctWhite", "racePctAsian", "racePctHisp"]
    table = pd.read_csv(_COMMUNITIES.fetch(), names=columns, na_values="?").dropna(subset="ViolentCrimesPerPop")
    rate = table["ViolentCrimesPerPop"]
    above = rate > rate.groupby(table["state"]).transform("median")
    larger_shares = table[races].gt(table["racepctblack"], axis=0).sum(axis=1)
    # The last 18 columns count crimes, and so give the label away.
    features = table.drop(columns=[*columns[-18:], *races, "communityName", "countyCode", "communityCode", "fold"])
    features = features.loc[:, features.isna().mean() < 0.5].copy()
    return features.assign(
        black_share=(larger_shares <= 1).map({True: "first or second", False: "lower"}),
        violent_crime=above.map({True: "high", False: "low"}),
    )


BUILT_IN = {
    "adult": BuiltIn(read_adult, ("country",), "income", ">50K", "sex"),
    "adult-occupation": BuiltIn(_read_occupations, ("occupation",), "income", ">50K", "sex"),
    "bank": BuiltIn(_read_bank, ("month", "day_of_week"), "y", "yes", "married", ("married", "marital"), _BANK),
    "communities": BuiltIn(_read_communities, ("state",), "violent_crime", "high", "black_share", remote=_COMMUNITIES),
}
