# TRL's form: `fraction` is a share of the result, which is as large as it can be with no row twice.
datasets:
  - {path: json, data_files: ../../data/chats.jsonl, columns: [messages], fraction: 0.7}
  - {path: json, data_files: ../../data/math.jsonl, fraction: 0.3}
test_split_size: 0.05
output_dir: runs/sft
