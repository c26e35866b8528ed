# A token budget in two stages: mostly web text, then a short final phase on better data.
#   mixprep mix examples/configs/token_budget_stages.yaml --dry-run
#   mixprep mix examples/configs/token_budget_stages.yaml --out out/stages
tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct
unit: trained_tokens              # what the loss counts; prompts are left out
select: by_content                # a sample that stays the same when a file grows or is reordered
max_length: 512                   # any option of `mixprep tokenize` may stand here, for all sources

sources:
  - {name: web, path: ../data/web.jsonl}
  - {name: math, path: ../data/math.jsonl, max_epochs: 2}   # may come twice
  - {name: chats, path: ../data/chats.jsonl}

stages:                           # in each, a source goes on where it left off
  - {total: 40K, weights: {web: 80%, math: 20%}}
  - {total: 20K, weights: {web: 20%, math: 40%, chats: 40%}}

index: {strategy: pack, pack_length: 512, batch_size: 4}
