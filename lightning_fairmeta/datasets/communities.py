"""Communities and Crime: is a community's rate of violent crime above the median of its state?

By M. Redmond, doi:10.24432/C5PC8X, UCI Machine Learning Repository, CC BY 4.0.
"""

import pandas as pd

from lightning_fairmeta.datasets.builtin import BuiltIn
from lightning_fairmeta.datasets.download import RemoteFile

_FILE = RemoteFile(
    name="CommViolPredUnnormalizedData.txt",
    sha256="383a9530b2802b4457986095b13af8f02a802a2504feaef45783f9c129e003f1",
    url="https://archive.ics.uci.edu/static/public/211/communities+and+crime+unnormalized.zip",
)
_HEADER = """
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
_RACE_SHARES = ["racepctblack", "racePctWhite", "racePctAsian", "racePctHisp"]
_IDENTIFIERS = ["communityName", "countyCode", "communityCode", "fold"]


def _load() -> pd.DataFrame:
    columns = _HEADER.split()
    table = pd.read_csv(_FILE.fetch(), names=columns, na_values="?").dropna(subset="ViolentCrimesPerPop")
    rate = table["ViolentCrimesPerPop"]
    above = rate > rate.groupby(table["state"]).transform("median")
    larger_shares = table[_RACE_SHARES].gt(table["racepctblack"], axis=0).sum(axis=1)
    # The last 18 columns count crimes, and so give the label away.
    features = table.drop(columns=[*columns[-18:], *_RACE_SHARES, *_IDENTIFIERS])
    features = features.loc[:, features.isna().mean() < 0.5].copy()
    return features.assign(
        black_share=(larger_shares <= 1).map({True: "first or second", False: "lower"}),
        violent_crime=above.map({True: "high", False: "low"}),
    )


COMMUNITIES = BuiltIn(
    _load, task=("state",), target="violent_crime", positive="high", sensitive="black_share", remote=_FILE
)
