from inspect_mrcr import audit, fresh_mrcr
from tests.generation.helpers import list_passages, load_prompts_by_id
from tests.support.synthetic_data import (
    V2,
    encode_parquet,
    get_row_messages,
    make_openai_row,
)


def test_openai_pool_has_passages_of_published_2_needle_files(file_server):
    rows = [make_openai_row(seed) for seed in range(8)]
    for part in (0, 1):
        file_server.add_to_hub(V2, f"2needle/2needle_{part}.parquet", encode_parquet(rows[part::2]))
    arguments = {"pool": "openai", "needles": 3, "bins": "16k", "per_cell": 5}
    task = fresh_mrcr(**arguments)
    assert audit(task).faults == []
    prompts = load_prompts_by_id(task)
    passages = {*list_passages(prompt) for prompt in prompts.values()}
    assert passages <= {text for row in rows for _, text in get_row_messages(row)}
    # The second task reads the passages from the cache.
    assert load_prompts_by_id(fresh_mrcr(**arguments)) == prompts
