# SPDX-License-Identifier: GPL-2.0
# Builds peerlane.ko for the running kernel, or for KVER or the headers in KDIR.
KVER ?= $(shell uname -r)
KDIR ?= /lib/modules/$(KVER)/build

include version.mk

.PHONY: modules clean
modules clean:
	$(MAKE) -C $(KDIR) M=$(CURDIR) KCPPFLAGS='$(KCPPFLAGS) -DPEERLANE_VERSION=$(PEERLANE_VERSION)' $@
