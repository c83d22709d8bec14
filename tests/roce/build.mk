.PHONY: tshark-setup

tshark-setup: rig-setup
	@scripts/setup.sh packages tshark:tshark

build/roce-traffic: tests/e2e/capture/testdata/traffic.c | rig-setup
	mkdir -p build && $(CC) -O1 -g -Wall -Wextra -Werror -o $@ $< -libverbs

test: tshark-setup build/roce-traffic
ifneq ($(findstring capture,$(PKG))$(filter ./... ./tests/... ./tests/e2e/...,$(PKG)),)
e2e: tshark-setup build/roce-traffic
endif
