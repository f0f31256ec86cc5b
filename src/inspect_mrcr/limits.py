"""Upper limits on parameters and input sizes. All published data is within them."""

from inspect_mrcr.bins import PUBLISHED_BINS

# The maximum values of the task parameters `hops`, `needles`, `per_cell` and `questions`.
MAX_HOPS = 16
MAX_NEEDLES = 32
MAX_PER_CELL = 10_000
MAX_QUESTIONS = 256

# The maximum token count of a sample. It has a margin, because Google's token counts can exceed the
# last bin's upper bound by the length of the question.
MAX_TOKENS = PUBLISHED_BINS[-1] + 4096

# The maximum length of a row in a data file. The longest rows have 8M tokens, which in English are
# about 41M characters.
MAX_ROW_CHARS = 100_000_000

# The maximum length of a passage or an answer. It bounds the time to grade a reply, which is
# quadratic in length. The longest published answer has only 810 tokens.
MAX_PASSAGE_CHARS = 100_000

# The recommended `max_tokens` for a non-reasoning model, and for a reasoning model.
ANSWER_MAX_TOKENS, REASONING_MAX_TOKENS = 2048, 32_000
