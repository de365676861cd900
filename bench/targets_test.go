package bench

import (
	"cmp"
	"fmt"
	"net/http"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

// measureMedians simulates s with several seeds, and returns the median of each metric.
// The seeds determine the traffic, but not each library's jitter.
func (s scenario) measureMedians(t *testing.T, c client, seeds int) []float64 {
	seeds = max(seeds, s.seeds)
	samples := make([][]float64, len(s.metrics))
	for i := range samples {
		samples[i] = make([]float64, seeds)
	}
	runInParallel(seeds, func(seed int) {
		sim := s.simulate(t, c, uint64(seed), 0)
		for i, m := range s.metrics {
			samples[i][seed] = m.measure(sim)
		}
	})
	results := make([]float64, len(samples))
	for i, sample := range samples {
		slices.Sort(sample)
		results[i] = sample[seeds/2]
	}
	return results
}

func findScenario(name string) scenario {
	return faultScenarios[slices.IndexFunc(faultScenarios, func(s scenario) bool { return s.name == name })]
}

func (s scenario) assertTargets(t *testing.T) {
	t.Helper()
	t.Parallel()
	line := t.Name()
	for i, actual := range s.measureMedians(t, s.getClients()[0], cmp.Or(s.seeds, 3)) {
		line += fmt.Sprintf(" | %s %s", s.metrics[i].name, s.metrics[i].formatResult(actual))
		assert.LessOrEqual(t, actual, s.metrics[i].target, s.metrics[i].name)
	}
	t.Log(line)
}

func TestTargets(t *testing.T) {
	for _, g := range groups {
		for _, s := range g.scenarios {
			t.Run(g.name+"/"+s.name, func(t *testing.T) { s.assertTargets(t) })
		}
	}
}

func TestEveryWorkloadSurvivesRestart(t *testing.T) {
	for _, status := range []int{http.StatusBadGateway, connRefused} {
		for _, faultDuration := range []time.Duration{time.Second, 7 * time.Second, 18 * time.Second} {
			for name, run := range map[string]func(*simulation){
				"script": func(sim *simulation) { sim.runWorkerPool(1, 600, sim.newTransport(sim.newOutageServer(status)), nil) },
				"pool": func(sim *simulation) {
					sim.runWorkerPool(30, 16_000, sim.newTransport(sim.newOutageServer(status)), nil)
				},
				"low traffic":  func(sim *simulation) { sim.rate = 0.5; sim.runThroughFault(sim.newOutageServer(status), nil) },
				"high traffic": func(sim *simulation) { sim.runThroughFault(sim.newOutageServer(status), nil) },
			} {
				for seed := range uint64(3) {
					assert.Zero(t, scenario{run: run}.simulate(t, defaultClient, seed, faultDuration).failedCallCount(), "%s, %d for %v", name, status, faultDuration)
				}
			}
		}
	}
}

func TestLayeredClientsSurviveRestart(t *testing.T) {
	for _, c := range []client{nestedClient, chainedClient} {
		for _, name := range []string{"single-call-2s", "restart-14s", "workers-14s"} {
			assert.Zero(t, findScenario(name).simulate(t, c, 0, 0).failedCallCount(), "%s: %s", c.name, name)
		}
		assert.Less(t, findScenario("outage").simulate(t, c, 0, 0).amplificationDuringFault(), 0.015, c.name)
	}
}
