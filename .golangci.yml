version: "2"
linters:
  default: standard
  enable: [errorlint, gocritic, misspell, nolintlint, revive, unconvert, unparam]
  settings:
    errcheck:
      exclude-functions: [fmt.Fprint, fmt.Fprintf, fmt.Fprintln]
  exclusions:
    rules:
      - linters: [errcheck]
        source: '^\s*defer .*\.Close\(\)$'
      - linters: [revive]
        path: internal/testutil/
        text: '^exported:'
      - linters: [staticcheck] # deprecated, and still under Kubernetes' and Google's clients
        path: transports_test.go
        text: 'SA1019: .*golang.org/x/net/http2'
formatters:
  enable: [gofmt]
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
