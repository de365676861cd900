MODULES := . otelretry redisbudget integration bench
GOLANGCI_LINT ?= golangci-lint

# Debian installs nginx and HAProxy here, which is not in an ordinary user's PATH.
export PATH := $(PATH):/usr/sbin

.PHONY: test test-all test-simulation test-others lint fuzz soak servers bench pin

GO_TEST_RACE := go test -race -count 1 -timeout 30m ./...

# Needs only Go.
test:
	go test ./...

# The simulations run in virtual time, so they can use the CPU that the other modules leave idle.
test-all:
	@$(MAKE) --no-print-directory -j 2 test-simulation test-others

test-simulation:
	@cd bench && nice -n 19 $(GO_TEST_RACE)

test-others:
	@set -e; for m in $(filter-out bench,$(MODULES)); do (cd $$m && $(GO_TEST_RACE)); done

lint:
	@set -e; for m in $(MODULES); do (cd $$m && echo "lint $$m" && go vet ./... && $(GOLANGCI_LINT) run && go mod tidy -diff); done

fuzz:
	go test -run '^$$' -fuzz FuzzTimingHeaders -fuzztime 30s .
	go test -run '^$$' -fuzz FuzzPolicyFile -fuzztime 30s .
	go test -run '^$$' -fuzz FuzzContentRange -fuzztime 30s ./internal/blackbox
	go test -run '^$$' -fuzz FuzzQuery -fuzztime 30s ./internal/idempotency

soak:
	cd integration && CI=true go test -race -count 1 -v -run Soak -calls 100000 .

# Needs docker-registry, minio, consul and vault on the PATH. Rewrites their table under docs/.
servers:
	cd integration && go test -count 1 -v -parallel 6 -timeout 30m -run RealServers -servers ../docs/benchmarks.md .

# Rewrites the tables and the chart under docs/. Prints the download throughput.
bench:
	cd bench && go test -count 1 -timeout 60m -run Report -benchtime 200ms -docs ../docs .
	cd integration && go test -run '^$$' -bench Download -benchtime 100x .

# Users of otelretry and redisbudget do not see their replace lines, so each must
# require a real commit of the core. Run this after committing a change that they need.
pin:
	@v=v0.0.0-$$(TZ=UTC git log -1 --abbrev=12 --date=format-local:%Y%m%d%H%M%S --format=%cd-%h); \
	for m in otelretry redisbudget; do (cd $$m && go mod edit -require github.com/httpretry/httpretry@$$v); done
