# A source for each file, all with the same share. One that runs out stops, and the others make up for it.
#   mixprep mix examples/configs/expand_files.yaml --dry-run
tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct
select: by_content
unit: tokens
total: 150K

alpha: 0                          # with the next two keys, this is UniMax
on_short: redistribute
max_epochs: 2

sources:
  - name: data
    path: [../data/chats.jsonl, ../data/math.jsonl, ../data/web.jsonl]   # or a folder, or a glob
    expand: file                  # `folder` makes a source of each subfolder instead
