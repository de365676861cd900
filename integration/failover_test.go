//go:build linux

package integration

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/httpretry/httpretry"
	"github.com/httpretry/httpretry/failover"
	"github.com/httpretry/httpretry/internal/testutil"
)

func TestFailoverSurvivesKilledReplicas(t *testing.T) {
	t.Parallel()
	var replicas []*backendProcess
	var hosts []string
	for i := range 3 {
		b := &backendProcess{addr: testutil.FindClosedPort(t), journal: filepath.Join(t.TempDir(), fmt.Sprint(i))}
		b.start(t)
		t.Cleanup(func() { killProcess(b.cmd) })
		replicas, hosts = append(replicas, b), append(hosts, b.addr)
	}
	client := httpretry.NewClient()
	defer client.CloseIdleConnections()
	tr := client.Transport.(*httpretry.Transport)
	tr.Base = &failover.Transport{Base: tr.Base, Hosts: hosts}
	tr.Policy.BufferResponse = 1 << 20 // a replica can be killed in the middle of a response

	var traffic sync.WaitGroup
	for method, maxFailures := range map[string]int{"GET": 0, "POST": 50} {
		traffic.Go(func() {
			failed := runAtFixedRate(1000, 10*time.Millisecond, func(i int) error {
				req := testutil.NewRequest(t.Context(), method, "http://"+hosts[0], nil, "Call", fmt.Sprint(method, i), "Checksum", computeChecksum(nil))
				resp, err := client.Do(req)
				if err != nil {
					return err
				}
				return errors.Join(getError(io.Copy(io.Discard, resp.Body)), resp.Body.Close())
			})
			t.Logf("%d of 1,000 %ss failed", failed, method)
			assert.LessOrEqual(t, failed, maxFailures, method)
		})
	}
	// Each step kills or restarts one replica. During one step all three are down.
	down := map[int]bool{}
	for _, i := range []int{0, 1, 0, 2, 0, 1, 2, 1, 0} {
		<-time.After(time.Second)
		down[i] = !down[i]
		if down[i] {
			killProcess(replicas[i].cmd)
		} else {
			replicas[i].start(t)
		}
	}
	traffic.Wait()

	executed := map[string]bool{}
	for _, b := range replicas {
		journal, err := os.ReadFile(b.journal)
		require.NoError(t, err)
		assert.NotEmpty(t, journal, "each replica serves at least one request")
		for id := range strings.FieldsSeq(string(journal)) {
			assert.False(t, executed[id] && strings.HasPrefix(id, "POST"), "%s was executed twice", id)
			executed[id] = true
		}
	}
}
