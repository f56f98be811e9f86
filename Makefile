# SPDX-License-Identifier: GPL-2.0
# The project's commands. Kbuild says how the modules are built.

MAKEFLAGS += --no-print-directory
.NOTPARALLEL:

# Where the modules and their objects go.
BUILD := build
out := $(abspath $(BUILD))

# These are the user's text, in which "$" is nothing special.
override TOPOLOGY := $(value TOPOLOGY)
override TESTS := $(value TESTS)
override CASES := $(value CASES)
override MINUTES := $(value MINUTES)
export HCA STACK TOPOLOGY TESTS CASES MINUTES

.PHONY: modules demo shell run test test-compat test-slow test-debug test-all soak fuzz bench profile lint clean help
.PHONY: deb rpm install uninstall test-install test-symbols doc rust-analyzer

modules: ## Build build/modules/ib_core.ko and ib_umad.ko (the default)
ifeq ($(KDIR),)
	@scripts/in-env scripts/build modules
else
	$(if $(refusal),$(error $(refusal)))
	+@scripts/kbuild '$(KDIR)' $(out)

refusal = $(shell scripts/check-kernel '$(KDIR)')
endif

demo: ## Bring up a subnet in a guest, and check each step
	@scripts/in-env scripts/demo

shell: ## Give a prompt in that guest, with the subnet up
	@scripts/in-env scripts/demo --shell

# The variables of make run have common names, so they go to no other command, and get a prefix.
run-variables := SCRIPT SHARE OUT PACKAGES TIMEOUT SM CAPTURE PWD
unexport $(filter-out PWD,$(run-variables))
$(foreach name,$(run-variables),$(eval run: export RUN_$(name) := $$(value $(name))))
unexport HCAS REPLACE
$(foreach name,HCAS REPLACE,$(eval demo shell run: export RUN_$(name) := $$(value $(name))))

run: ## Run SCRIPT with bash in that guest, and fail if it does
	@scripts/in-env scripts/demo --run

test: ## Run the cargo tests, and the guest tests on one stack
	@scripts/in-env scripts/test

test-compat: ## Run the guest tests on the other three stacks, and between ours and C
	@scripts/in-env scripts/test --compat

test-slow: ## Run the storms, and each limit at ten times its value
	@scripts/in-env scripts/test --slow

test-debug: ## Run guest tests under KASAN, lockdep and kmemleak, on a kernel built for that
	@scripts/in-env scripts/test --debug $(if $(filter 1,$(ALL)),--all)

test-all: ## Run every test: each kernel, flavour and stack, the debug kernel and the packages
	@scripts/test-all

soak: ## Keep a subnet busy and break it, for 30 minutes
	@scripts/in-env scripts/soak "$$MINUTES"

fuzz: ## Fuzz the parsers and the protocol, briefly and from a fixed seed
	@scripts/in-env scripts/fuzz

bench: ## Measure our stack against C (about 5 minutes)
	@scripts/in-env scripts/bench $(bench-flags) "$$CASES"

bench-flags = $(if $(filter 1,$(LARGE)),--large) $(if $(filter 0,$(WALL)),--count-only) $(if $(filter 1,$(DOCS)),--update-docs)

profile: ## Show the instructions of benchmark cases by function
	@scripts/in-env scripts/bench --profile "$$CASES"

lint: ## Run rustfmt, clippy and shellcheck
	@scripts/in-env scripts/lint

deb: ## Build the DKMS, -dev and madctl packages in build/deb
	@scripts/in-env packaging/build-debs

rpm: ## Build them as RPM packages in build/rpm
	@scripts/in-env packaging/build-rpms

install: ## Build for the running kernel with this machine's tools, and install
	@packaging/install

uninstall: ## Remove what make install put in, for every kernel
	@packaging/install --remove

test-install: ## Install, boot, switch and remove, in a throwaway root
	@scripts/in-env tests/install/run

test-symbols: ## Compare our CRCs with the stock ones under gendwarfksyms
	@scripts/in-env scripts/test-symbols

doc: ## Build the Rust API's documentation in build/doc
	@scripts/in-env scripts/doc

rust-analyzer: ## Write rust-project.json, for an editor
	@scripts/rust-analyzer

clean: ## Remove build/; the cached build environment stays
	rm -rf build

help: ## List the commands and their variables
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | awk -F '\t' '{ printf "  make %-14s %s\n", $$1, $$2 }'
	@echo
	@echo '  KDIR=DIR       make: use this prepared kernel build folder and the tools on PATH'
	@echo '  KERNEL=SERIES  make, demo, shell, run, soak, test: 6.12 (the default), 7.2, 7.3 or newest'
	@echo '  ARCH=NAME      the same: amd64 (the default) or arm64'
	@echo '  FLAVOUR=NAME   the same: rt for PREEMPT_RT, or 16k for arm64 with 16 KiB pages'
	@echo '  SCRIPT=FILE    run: the script; see Documentation/testbed/jobs.md for SHARE, OUT, PACKAGES and more'
	@echo '  HCA=MODEL      demo, shell, run, soak: tavor (the default), mlx5 or mlx4; test: only that one'
	@echo '  HCAS=N         demo, shell, run: emulate this many HCAs, up to 8'
	@echo '  REPLACE=NAMES  demo, shell, run: the CAs that they replace, with commas between them'
	@echo '  STACK=NAME     demo, shell, run, test: rust (the default), c, rust-core or rust-umad'
	@echo '  TOPOLOGY=FILE  demo, shell, run: emulate the fabric in this ibnetdiscover output'
	@echo '  TESTS=WORDS    test and test-*: run the tests whose names contain one of the words'
	@echo '  ALL=1          test-debug: run every test that the debug kernel can, not a choice'
	@echo '  MINUTES=N      soak: run for this long'
	@echo '  CASES=NAMES    bench, profile: run these cases; with STACK, on that stack alone'
	@echo "  LARGE=1        bench: run C's largest cases too"
	@echo '  WALL=0         bench: only count instructions and bytes'
	@echo '  DOCS=1         bench: write the figures to Documentation/performance.md'
	@echo '  KVER=RELEASE   install: build for this installed kernel (STACK and KDIR apply too)'
	@echo '  DESTDIR=DIR    install, uninstall: work under this folder'
	@echo '  PREFIX=DIR     install, uninstall: where the commands go (/usr/local)'
