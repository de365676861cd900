// Package integration contains httpretry's end-to-end tests: with real SDKs, through
// nginx and HAProxy, installed from a git URL, and against the code in its documentation.
package integration
