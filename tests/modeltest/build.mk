# make model   a long run of the model in the rig: STEPS in each combination; also SEED=, KERNEL= and RUN=

.PHONY: model

model: export MODEL_RUN := $(value RUN)
model: rig-setup build/rig
	go test -c -vet=off -tags e2e -o build/model.test ./tests/e2e/model
	build/rig --kernel $(or $(KERNEL),6.12) --timeout 24h -- \
		env PEERLANE_MODEL_STEPS=$(or $(STEPS),2000) PEERLANE_MODEL_SEED=$(SEED) \
		sh -c 'build/model.test -test.v -test.timeout=0 -test.run="$$0" || { dmesg | tail -n 100; exit 1; }' "$$MODEL_RUN"
