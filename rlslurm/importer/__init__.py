"""Turn a verl shell script or sbatch file into a job."""
