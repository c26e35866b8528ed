# HeteroFusion's form: main sources whole, and the others as replay. The names are in dataset_info.json.
data_global:
  dataset_dir: .
  template: llama3
  cutoff_len: 512
  batch_size: 1
tasks:
  - task_name: learn_math
    datasets:
      - {name: word_problems, type: main}
      - {name: small_talk, type: replay, ratio: 0.2}
