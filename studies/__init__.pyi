from openset_oracle.studies.execution.local import Local as Local
from openset_oracle.studies.execution.results import Failure as Failure, StudyResult as StudyResult
from openset_oracle.studies.execution.slurm import Slurm as Slurm
from openset_oracle.studies.outlier_exposure.run import exposure as exposure
from openset_oracle.studies.sweeps.run import sweep as sweep
