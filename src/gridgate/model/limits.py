"""Upper bounds on user input."""

MAX_SUBJOBS_PER_TASK = 1_000_000
MAX_TASKS_PER_JOB = 10_000
MAX_SUBJOBS_PER_JOB = 10_000_000
MAX_FILE_BYTES = 64 << 20
MAX_NAME_LENGTH = 128
# A command or a variable reaches the shell as one string, which Linux caps at 128 KiB.
MAX_COMMAND_BYTES = 120 << 10
MAX_PATH_LENGTH = 4096
MAX_LIST_LENGTH = 10_000
MAX_LICENSES_PER_JOB = 1000
MAX_DEPENDENCIES_PER_JOB = 200_000
# These names are part of the job's record, which every scheduling pass reads.
MAX_NODE_NAMES_BYTES = 16 << 10
MAX_NUMBER = 2**31 - 1
MAX_SWEEP_VALUE = 2**62
MAX_JOB_ID = 2**40
MAX_RETRIES = 1000
MAX_KEY_LENGTH = 256
