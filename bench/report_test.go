package bench

import (
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"runtime/debug"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

var docs = flag.String("docs", "", "rewrite the tables and the chart in this directory")

// Each subtest of TestReport writes one table and can be selected with -run. The
// subtests run one at a time, so no simulation competes with a timing for the CPU.
func TestReport(t *testing.T) {
	if *docs == "" {
		t.Skip(`run by "make bench"`)
	}
	writeTable := func(t *testing.T, file, name string, build func(*testing.T) table) {
		t.Run(name, func(t *testing.T) { build(t).replaceIn(t, file, name) })
	}
	t.Run("timings", func(t *testing.T) {
		for _, suite := range overheadSuites {
			writeTable(t, benchmarksPage, suite.name, func(*testing.T) table { return buildOverheadTable(suite) })
		}
	})

	// Simulations allocate quickly and retain little, so frequent collections would dominate.
	defer debug.SetGCPercent(debug.SetGCPercent(800))
	t.Run("random", func(t *testing.T) {
		suite := &randomSuite{faultTypes: faultTypes, scenarioCount: 60}
		for _, spec := range []struct {
			name    string
			mix     requestMix
			clients []client
		}{
			{"default-idempotent", idempotentOnly, allClients},
			{"service-idempotent", idempotentOnly, serviceClients},
			{"default-mixed", withPOSTs, allClients},
			{"service-mixed", withPOSTs, serviceClients},
		} {
			writeTable(t, benchmarksPage, spec.name, func(t *testing.T) table { return buildRandomTable(t, suite, spec.mix, spec.clients) })
		}
		writeTable(t, "../README.md", "summary", func(t *testing.T) table { return buildSummaryTable(t, suite) })
	})
	t.Run("named", func(t *testing.T) {
		for _, g := range groups {
			writeTable(t, benchmarksPage, g.name, func(t *testing.T) table { return buildComparisonTable(t, g.scenarios) })
		}
		t.Run("chart", func(t *testing.T) { drawChart(t, filepath.Join(*docs, "retry-storms.png")) })
	})
}

const (
	benchmarksPage = "benchmarks.md"
	meanRowTitle   = "**mean of all transient faults**"
)

type table [][]string

// buildRandomTable returns each client's failure rate and amplification by fault type.
func buildRandomTable(t *testing.T, suite *randomSuite, mix requestMix, clients []client) table {
	rows := table{append([]string{"Fault"}, listNames(clients)...)}
	for _, fault := range suite.faultTypes {
		rows = append(rows, []string{fault.name})
	}
	regressions := []string{fmt.Sprint("regressions against no retries, of ", suite.scenarioCount*len(suite.faultTypes))}
	rows = append(rows, []string{meanRowTitle})
	for _, c := range clients {
		byFault, overall := suite.summarize(t, mix, c)
		for i, s := range append(byFault, overall) {
			rows[1+i] = append(rows[1+i], fmt.Sprintf("%.1f%% at %.2f", 100*s.failureRate, s.amplification))
		}
		regressions = append(regressions, fmt.Sprint(overall.regressions))
	}
	return append(rows, regressions)
}

// buildSummaryTable returns the failure rates of idempotent requests for selected fault
// types, with the default settings and with the settings for a service.
func buildSummaryTable(t *testing.T, suite *randomSuite) (rows table) {
	clients := []client{noRetryClient, defaultClient, retryablehttpClient, serviceClient, retryablehttpServiceClient}
	full := buildRandomTable(t, suite, idempotentOnly, clients)
	rows = table{full[0]}
	for i, row := range full[1 : len(full)-1] {
		if i < len(suite.faultTypes) && !suite.faultTypes[i].inSummary {
			continue
		}
		for column := 1; column < len(row); column++ {
			row[column], _, _ = strings.Cut(row[column], " at ")
		}
		rows = append(rows, row)
	}
	return rows
}

// replaceIn writes the table between the markers for name in file.
func (rows table) replaceIn(t *testing.T, file, name string) {
	var text strings.Builder
	for i, row := range rows {
		text.WriteString("| " + strings.Join(row, " | ") + " |\n")
		if i == 0 {
			text.WriteString(strings.Repeat("|---", len(row)) + "|\n")
		}
	}
	path, start, end := filepath.Join(*docs, file), "<!-- "+name+" -->\n", "<!-- /"+name+" -->"
	page, err := os.ReadFile(path)
	require.NoError(t, err)
	before, rest, _ := strings.Cut(string(page), start)
	_, after, found := strings.Cut(rest, end)
	require.True(t, found, "%s has no markers %q and %q", path, start, end)
	require.NoError(t, os.WriteFile(path, []byte(before+start+text.String()+end+after), 0o600))
}

func listNames(clients []client) (names []string) {
	for _, c := range clients {
		names = append(names, c.name)
	}
	return names
}

// formatResult formats httpretry's result x, in bold if it exceeds the target.
func (m metric) formatResult(x float64) string {
	if x > m.target {
		return "**" + m.format(x) + "**"
	}
	return m.format(x)
}

func (m metric) formatTarget() string {
	if m.target == noTarget {
		return ""
	}
	return m.format(m.target)
}

// buildComparisonTable returns one row per metric. A variant of the preceding scenario
// lists only httpretry's client, and its other cells are empty.
func buildComparisonTable(t *testing.T, scenarios []scenario) table {
	rows := table{slices.Concat([]string{"Scenario", "Metric", "Test limit"}, listNames(scenarios[0].getClients()))}
	for _, s := range scenarios {
		clients := s.getClients()
		results := make([][]float64, len(clients))
		runInParallel(len(clients), func(i int) { results[i] = s.measureMedians(t, clients[i], 5) })
		title := "**" + s.name + "**: " + s.description
		for i, m := range s.metrics {
			row := []string{title, m.name, m.formatTarget(), m.formatResult(results[0][i])}
			for _, other := range results[1:] {
				row = append(row, m.format(other[i]))
			}
			row = append(row, make([]string, len(rows[0])-len(row))...)
			rows, title = append(rows, row), ""
		}
	}
	if !slices.ContainsFunc(rows[1:], func(row []string) bool { return row[2] != "" }) {
		for i := range rows {
			rows[i] = slices.Delete(rows[i], 2, 3)
		}
	}
	return rows
}

// buildOverheadTable benchmarks the clients in rotation, five times each, and reports medians.
func buildOverheadTable(suite overheadSuite) table {
	rows := table{slices.Concat([]string{"Call"}, listNames(suite.clients))}
	getNanosPerOp := func(r testing.BenchmarkResult) float64 { return float64(r.T) / float64(max(1, r.N)) }
	for _, benchmark := range suite.cases {
		samples := make([][]testing.BenchmarkResult, len(suite.clients))
		for range 5 {
			for i, c := range suite.clients {
				samples[i] = append(samples[i], testing.Benchmark(func(b *testing.B) { benchmark.run(b, c) }))
			}
		}
		var results []testing.BenchmarkResult
		for _, sample := range samples {
			slices.SortFunc(sample, func(a, b testing.BenchmarkResult) int { return int(1000 * (getNanosPerOp(a) - getNanosPerOp(b))) })
			results = append(results, sample[2])
		}
		row, baseline := []string{benchmark.name}, slices.Index(listNames(suite.clients), noRetryClient.name)
		for i, r := range results {
			ns, allocs := getNanosPerOp(r), r.AllocsPerOp()
			if suite.subtractBaseline && i != baseline {
				ns, allocs = ns-getNanosPerOp(results[baseline]), allocs-results[baseline].AllocsPerOp()
			}
			if r.N == 0 {
				row = append(row, "")
			} else {
				row = append(row, fmt.Sprintf("%s, %d", formatNanoseconds(ns), allocs))
			}
		}
		rows = append(rows, row)
	}
	return rows
}

func formatNanoseconds(ns float64) string {
	switch {
	case ns >= 1e6:
		return formatNumber(ns/1e6) + "ms"
	case ns >= 1e3:
		return formatNumber(ns/1e3) + "µs"
	}
	return fmt.Sprintf("%.0fns", ns)
}

func TestTablesHaveOneCellPerColumn(t *testing.T) {
	t.Parallel()
	suite := &randomSuite{faultTypes: faultTypes[:2], scenarioCount: 1}
	single := findScenario("single-call-2s")
	variant := single
	variant.clients = []client{strictBudgetClient}
	for name, tc := range map[string]struct {
		rows                  table
		rowCount, columnCount int
	}{
		"random":     {buildRandomTable(t, suite, withPOSTs, serviceClients), 5, 4},
		"summary":    {buildSummaryTable(t, suite), 3, 6},
		"comparison": {buildComparisonTable(t, []scenario{single, variant}), 3, 8},
	} {
		t.Log(tc.rows)
		require.Len(t, tc.rows, tc.rowCount, name)
		for _, row := range tc.rows {
			require.Len(t, row, tc.columnCount, name)
		}
	}
}
