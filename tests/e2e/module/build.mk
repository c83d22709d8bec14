.PHONY: undrained

undrained: rig-setup build/rig
	@tests/e2e/module/undrained.sh $(or $(KERNEL),6.12)
