mixprep mix mixture.yaml --out prepared
mixprep index prepared --strategy bins --batch-size 2 --epochs 2
