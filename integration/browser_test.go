package integration

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestFetchIsUsedAndRetried(t *testing.T) {
	t.Parallel()
	node, err := exec.LookPath("node")
	if err != nil && os.Getenv("CI") == "" {
		t.Skip("node is not installed")
	}
	require.NoError(t, err)
	program := filepath.Join(t.TempDir(), "browser.wasm")
	runCommand(t, ".", []string{"GOOS=js", "GOARCH=wasm"}, "go", "build", "-o", program, "./testdata/browser")

	server := startFaultServer(t, newJSONHandler("{}"))
	server.setFaults(dropConnection, respondWith(503, ""))
	cmd := exec.Command(node, filepath.Join(runCommand(t, ".", nil, "go", "env", "GOROOT"), "lib", "wasm", "wasm_exec_node.js"), program, server.url)
	cmd.Args[0], cmd.Env = "browser", []string{} // net/http disables fetch if argv[0] is node
	out, err := cmd.CombinedOutput()
	require.NoError(t, err, "%s", out)
	assert.Contains(t, string(out), "200\n")
	assert.Equal(t, 3, server.requestCount())
}
