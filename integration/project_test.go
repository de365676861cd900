package integration

import (
	"cmp"
	"fmt"
	"io/fs"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.yaml.in/yaml/v3"
	k8syaml "sigs.k8s.io/yaml"

	"github.com/httpretry/httpretry"
	"github.com/httpretry/httpretry/examples/recipes"
	"github.com/httpretry/httpretry/internal/testutil"
)

const module = "github.com/httpretry/httpretry"

func runCommand(t *testing.T, dir string, env []string, args ...string) string {
	t.Helper()
	var stderr strings.Builder
	cmd := exec.Command(args[0], args[1:]...)
	cmd.Dir, cmd.Env, cmd.Stderr = dir, append(os.Environ(), env...), &stderr
	out, err := cmd.Output()
	require.NoError(t, err, "%v: %s", args, stderr.String())
	return strings.TrimSpace(string(out))
}

// readProjectFiles returns the contents of the project's files with the extension, keyed by path.
func readProjectFiles(t *testing.T, extension string) map[string]string {
	texts := map[string]string{}
	require.NoError(t, filepath.WalkDir("..", func(path string, _ fs.DirEntry, err error) error {
		if err != nil || filepath.Ext(path) != extension {
			return err
		}
		text, err := os.ReadFile(path)
		texts[path] = string(text)
		return err
	}))
	return texts
}

func TestGoInTheDocsIsCompiledCode(t *testing.T) {
	collapseWhitespace := func(s string) string { return strings.Join(strings.Fields(s), " ") }
	var source string
	for _, text := range readProjectFiles(t, ".go") {
		source += collapseWhitespace(text)
	}
	blocks := 0
	for path, page := range readProjectFiles(t, ".md") {
		for _, block := range regexp.MustCompile("(?s)```go\n(.*?)```").FindAllStringSubmatch(page, -1) {
			blocks++
			assert.True(t, strings.Contains(source, collapseWhitespace(block[1])), "%s: code block not found in any Go file:\n%s", path, block[1])
		}
	}
	assert.Greater(t, blocks, 10)
}

var (
	fencedCode = regexp.MustCompile("(?ms)^ *```.*?^ *```")
	inlineCode = regexp.MustCompile("`[^`\n]*`")
	heading    = regexp.MustCompile(`(?m)^#{1,6} +(.*?) *$`)
	// linkTarget matches an inline link or image, and a reference definition.
	linkTarget    = regexp.MustCompile(`(?m)\]\(([^)\s]+)[^)]*\)|^\[[^\]^]+\]: +(\S+)`)
	nonAnchorText = regexp.MustCompile(`\]\([^)]*\)|[^\pL\pN_ -]`)
)

// listAnchors returns the anchors that GitHub generates for the headings of page.
func listAnchors(page string) (anchors []string) {
	counts := map[string]int{}
	for _, match := range heading.FindAllStringSubmatch(fencedCode.ReplaceAllString(page, ""), -1) {
		anchor := strings.ReplaceAll(nonAnchorText.ReplaceAllString(strings.ToLower(match[1]), ""), " ", "-")
		if counts[anchor]++; counts[anchor] > 1 {
			anchor += "-" + strconv.Itoa(counts[anchor]-1)
		}
		anchors = append(anchors, anchor)
	}
	return anchors
}

// listRelativeLinks returns the link targets of page that have no scheme or host, and are not in code.
func listRelativeLinks(t *testing.T, page string) (links []*url.URL) {
	prose := inlineCode.ReplaceAllString(fencedCode.ReplaceAllString(page, ""), "code")
	for _, match := range linkTarget.FindAllStringSubmatch(prose, -1) {
		link, err := url.Parse(cmp.Or(match[1], match[2]))
		require.NoError(t, err)
		if link.Scheme == "" && link.Host == "" {
			links = append(links, link)
		}
	}
	return links
}

func TestMarkdownLinksResolve(t *testing.T) {
	pages, linkCount := readProjectFiles(t, ".md"), 0
	for path, page := range pages {
		for _, link := range listRelativeLinks(t, page) {
			linkCount++
			target := path
			if link.Path != "" {
				target = filepath.Join(filepath.Dir(path), link.Path)
			}
			_, err := os.Stat(target)
			if assert.NoError(t, err, "%s: link %s", path, link) && link.Fragment != "" {
				assert.Contains(t, listAnchors(pages[target]), link.Fragment, "%s: link %s", path, link)
			}
		}
	}
	assert.Greater(t, linkCount, 10)
}

func TestMarkdownParsingIgnoresCode(t *testing.T) {
	const page = "# The `Retry-After` header, and 429s\n## Limits\n```sh\n# comment\nf[0](x)\n```\n## Limits\n" +
		"[`a`](a.md#b) ![chart](c.png \"title\") `g[T](y)` [site](https://example.com)\n\n[d]: #limits\n"
	assert.Equal(t, []string{"the-retry-after-header-and-429s", "limits", "limits-1"}, listAnchors(page))
	assert.Equal(t, "[a.md#b c.png #limits]", fmt.Sprint(listRelativeLinks(t, page)))
}

func TestExamplesRun(t *testing.T) {
	assert.Regexp(t, `(?s)attempt 3: 200, stop: succeeded.*attempt 1: 429, retry in 1.*200 "done amount=500".*attempt 1: 502, stop: unsafe`,
		runCommand(t, "..", nil, "go", "run", "./examples/flaky"))
	assert.Regexp(t, `(?s)breaker open true.*\n[0-3] of 600 calls failed`, runCommand(t, "..", nil, "go", "run", "./examples/outage"))
	imported := regexp.MustCompile(`(\d+) jobs failed, (\d+) 429s`).FindAllStringSubmatch(runCommand(t, "..", nil, "go", "run", "./examples/importer", "-jobs", "200"), -1)
	require.Len(t, imported, 2)
	assert.Equal(t, []string{"0", "0"}, []string{imported[0][1], imported[1][1]})
	assert.Regexp(t, `httpretry_retries_total\{.*\} 2`, runCommand(t, "../otelretry", nil, "go", "run", "./examples/prometheus"))
}

// TestInstallFromGit follows the README's installation steps at HEAD.
func TestInstallFromGit(t *testing.T) {
	if _, err := os.Stat("../.git"); err != nil && os.Getenv("CI") == "" {
		t.Skip("not a git checkout")
	}
	checkout, commit := runCommand(t, "..", nil, "git", "rev-parse", "--show-toplevel"), runCommand(t, "..", nil, "git", "rev-parse", "HEAD")
	env := []string{
		"GIT_CONFIG_COUNT=1", "GIT_CONFIG_KEY_0=url.file://" + checkout + ".insteadOf", "GIT_CONFIG_VALUE_0=https://" + module,
		"GOPRIVATE=github.com/httpretry",
		// Use an isolated module cache, with the real one as its first proxy.
		"GOMODCACHE=" + t.TempDir(), "GOFLAGS=-modcacherw -trimpath", "GONOSUMDB=*",
		"GOPROXY=file://" + runCommand(t, ".", nil, "go", "env", "GOMODCACHE") + "/cache/download," + runCommand(t, ".", nil, "go", "env", "GOPROXY"),
	}
	for path, c := range map[string]struct{ imports, setup string }{
		"":             {},
		"/otelretry":   {`"` + module + `/otelretry"; "go.opentelemetry.io/otel"`, "tr.OnEvent, _ = otelretry.New(otel.GetMeterProvider())"},
		"/redisbudget": {`"` + module + `/redisbudget"; "github.com/redis/go-redis/v9"`, `tr.Policy.Budget = redisbudget.New(redis.NewClient(&redis.Options{Addr: "` + testutil.FindClosedPort(t) + `"}))`},
	} {
		dir := t.TempDir()
		require.NoError(t, os.WriteFile(filepath.Join(dir, "main.go"), []byte(`package main
			import ("fmt"; "net/http"; "net/http/httptest"; "`+module+`"; `+c.imports+`)
			func main() {
				server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
					if r.Header.Get("Retry-Attempt") == "" { w.WriteHeader(503) }
				}))
				tr := &httpretry.Transport{}
				`+c.setup+`
				resp, err := (&http.Client{Transport: tr}).Get(server.URL)
				fmt.Println(resp.StatusCode, err)
			}`), 0o600))
		runCommand(t, dir, env, "go", "mod", "init", "outside")
		runCommand(t, dir, env, "go", "get", module+path+"@"+commit)
		assert.Equal(t, "200 <nil>", runCommand(t, dir, env, "go", "run", "-mod=mod", "."), path)
	}
}

func TestImports(t *testing.T) {
	listImports := func(dir string, packages ...string) []string {
		return strings.Fields(runCommand(t, dir, nil, append([]string{"go", "list", "-f", `{{join .Imports " "}}`}, packages...)...))
	}
	for _, path := range listImports("..", ".", "./internal/...") {
		if first, _, _ := strings.Cut(path, "/"); strings.Contains(first, ".") && !strings.HasPrefix(path, module) {
			assert.Equal(t, "github.com/hashicorp/go-cleanhttp", path)
		}
	}
	for _, addOn := range []string{"../otelretry", "../redisbudget"} {
		assert.NotContains(t, strings.Join(listImports(addOn, "."), " "), module+"/internal", "an internal import would break with another version of the core")
	}
}

func TestPolicyInYAML(t *testing.T) {
	_, data, _ := strings.Cut(readProjectFiles(t, ".md")["../docs/configuration.md"], "```yaml\n")
	data, _, _ = strings.Cut(data, "```")
	expected := httpretry.Policy{
		MaxAttempts: 5, AttemptTimeout: 1500 * time.Millisecond, AlsoRetry: []int{408}, Budget: &httpretry.LocalBudget{Ratio: 0.2, Reserve: 20},
	}
	expectedBreaker := &httpretry.Breaker{Failures: 20, Cooldown: 30 * time.Second}
	for name, codec := range map[string]struct {
		marshal   func(any) ([]byte, error)
		unmarshal func([]byte, any) error
	}{
		"go.yaml.in":  {yaml.Marshal, yaml.Unmarshal},
		"sigs.k8s.io": {k8syaml.Marshal, func(data []byte, to any) error { return k8syaml.Unmarshal(data, to) }},
	} {
		var config struct {
			Retry   httpretry.Policy
			Breaker *httpretry.Breaker
		}
		require.NoError(t, codec.unmarshal([]byte(data), &config), name)
		assert.Equal(t, expected, config.Retry)
		assert.Equal(t, expectedBreaker, config.Breaker)

		config.Retry.Classify = recipes.StopOnInsufficientQuota
		written, err := codec.marshal(config)
		require.NoError(t, err)
		config.Retry, config.Breaker = httpretry.Policy{}, nil
		require.NoError(t, codec.unmarshal(written, &config))
		assert.Equal(t, expected, config.Retry)
		assert.Equal(t, expectedBreaker, config.Breaker)

		assert.ErrorContains(t, codec.unmarshal([]byte("retry: {max_wait: 30}"), &config), "needs a unit")
		assert.ErrorContains(t, codec.unmarshal([]byte("retry: {retries: 3}"), &config), `no setting "retries"`)
	}

	transport, err := loadTransport([]byte(data))
	require.NoError(t, err)
	assert.Equal(t, expected.MaxAttempts, transport.Policy.MaxAttempts)
	assert.Equal(t, httpretry.ServicePolicy().MaxDelay, transport.Policy.MaxDelay, "a field that the file omits keeps the preset's value")
	assert.Equal(t, expectedBreaker, transport.Breaker)
}
