"""Input size limits, checked before the input is loaded into memory."""

MAX_DATA_BYTES = 2 * 2**30  # all the files of one task
MAX_CELL_CHARACTERS = 1_000_000  # checked before tokenization and the context length
MAX_TASK_LABELS = 1000
MAX_PACK_FILE_BYTES = 64 * 2**20  # a vector for each layer of a 405B model takes 8 MiB
