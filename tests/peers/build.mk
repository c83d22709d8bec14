PEERS := build/peers

.PHONY: bench bench-rdma bench-programs

bench-programs: build/peerlane python $(PEERS)/gpupeer
	$(MAKE) -s -C tests/standin O=../../$(PEERS)/standin
	go build -o $(PEERS)/peers ./tests/peers
	go test -c -o $(PEERS)/dmaplan.test ./dmaplan
	go test -c -o $(PEERS)/ring.test ./internal/ring

abi-check: $(PEERS)/gpupeer
$(PEERS)/gpupeer: tests/peers/gpu/gpupeer.c gpu/cuda_api.h | setup
	@mkdir -p $(@D)
	$(CC) -O2 -Wall -Wextra -Werror -I gpu -o $@ $< -ldl

# Where fio, tshark or PyTorch cannot be installed, its rows say so.
bench: bench-programs
	-@scripts/setup.sh bench
	-@scripts/setup.sh packages tshark:tshark
	@$(PEERS)/peers $(if $(ROUNDS),-rounds '$(ROUNDS)') $(if $(SECONDS),-seconds '$(SECONDS)') $(if $(ROWS),-rows '$(ROWS)') \
		$(if $(MIB),-mib '$(MIB)') $(if $(GPU),-gpu '$(GPU)') \
		$(if $(PYTHON),,-python "$$(env=$$(scripts/fetch.sh python) && echo "$$env/env/bin/python")")

bench-rdma: rig-setup build/peerlane build/rig
	go build -o $(PEERS)/peers ./tests/peers
	@build/rig --machine pair $(if $(KERNEL),--kernel '$(KERNEL)') --timeout 1h -- env PEERLANE_BENCH_DIR=/tmp $(PEERS)/peers -rdma \
		$(if $(ROUNDS),-rounds '$(ROUNDS)') -seconds '$(or $(SECONDS),4)' $(if $(ROWS),-rows '$(ROWS)')
