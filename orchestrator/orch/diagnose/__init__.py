"""Why a job failed or is stuck. Pure."""
