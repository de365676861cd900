//go:build linux

package integration

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/v1/random"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	consul "github.com/hashicorp/consul/api/v2"
	vault "github.com/hashicorp/vault/api"
	"github.com/minio/minio-go/v7"
	"github.com/minio/minio-go/v7/pkg/credentials"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/httpretry/httpretry"
	"github.com/httpretry/httpretry/internal/testutil"
)

var realServers = []realServer{
	{"MinIO", buildMinIOCommand, newMinIOWorkload},
	{"registry", buildRegistryCommand, newRegistryWorkload},
	{"Consul", buildConsulCommand, newConsulWorkload},
	{"Vault", buildVaultCommand, newVaultWorkload},
}

func writeConfigFile(t *testing.T, dir, name, format string, args ...any) string {
	path := filepath.Join(dir, name)
	require.NoError(t, os.WriteFile(path, fmt.Appendf(nil, format, args...), 0o600))
	return path
}

func buildMinIOCommand(_ *testing.T, dir, addr string) []string {
	return []string{"env", "MINIO_UPDATE=off", "MINIO_BROWSER=off", "minio", "server", "--address", addr, dir}
}

// Each operation stores an object of 1 KiB or 200 KiB, and reads it back. A duplicate write creates a second version.
func newMinIOWorkload(t *testing.T, addr, proxy string, setup int) workload {
	creds := credentials.NewStaticV4("minioadmin", "minioadmin", "")
	direct, err := minio.New(addr, &minio.Options{Creds: creds})
	require.NoError(t, err)
	options, err := newMinIOOptions(creds)
	require.NoError(t, err)
	transport := options.Transport.(*httpretry.Transport)
	options.Region, transport.Base = "us-east-1", newBaseTransport(transport.Base, setup)
	if setup != setupRecipe {
		options.Transport = transport.Base
	}
	client, err := minio.New(proxy, options)
	require.NoError(t, err)
	return workload{
		checkReady: func() error {
			_ = direct.MakeBucket(t.Context(), *bucket, minio.MakeBucketOptions{}) // already exists after a restart
			return direct.EnableVersioning(t.Context(), *bucket)
		},
		runOperation: func(ctx context.Context, i int) error {
			key, data := fmt.Sprintf("%04d", i), testutil.GenerateRandomString(1<<10+i%2*199<<10+i)
			_, err := client.PutObject(ctx, *bucket, key, strings.NewReader(data), int64(len(data)), minio.PutObjectOptions{})
			if err != nil {
				return err
			}
			object, err := client.GetObject(ctx, *bucket, key, minio.GetObjectOptions{})
			if err != nil {
				return err
			}
			defer object.Close()
			actual, err := io.ReadAll(object)
			assert.True(t, err != nil || string(actual) == data, "object %d is corrupt", i)
			return err
		},
		countDuplicates: func(i int) (versions int) {
			for range direct.ListObjects(t.Context(), *bucket, minio.ListObjectsOptions{Prefix: fmt.Sprintf("%04d", i), WithVersions: true}) {
				versions++
			}
			return versions - 1
		},
	}
}

func buildRegistryCommand(t *testing.T, dir, addr string) []string {
	return []string{"docker-registry", "serve", writeConfigFile(t, dir, "config.yml", "version: 0.1\nstorage: {filesystem: {rootdirectory: %q}}\nhttp: {addr: %q, secret: s}\n", dir, addr)}
}

// Each operation pushes an image, and reads its digest back. Storage is content-addressed, so duplicates are impossible.
func newRegistryWorkload(t *testing.T, addr, proxy string, setup int) workload {
	base := newBaseTransport(remote.DefaultTransport, setup)
	transport := remote.WithTransport(base)
	if setup == setupRecipe {
		transport = newRegistryOption(base)
	}
	return workload{
		checkReady: func() error { return sendRequest(t.Context(), http.DefaultClient, "GET", "http://"+addr+"/v2/", nil) },
		runOperation: func(ctx context.Context, i int) error {
			tag, err := name.NewTag(fmt.Sprintf("%s/app:v%d", proxy, i))
			assert.NoError(t, err)
			image, err := random.Image(100<<10, 1, random.WithSource(rand.NewSource(int64(i))))
			assert.NoError(t, err)
			options := []remote.Option{transport, remote.WithContext(ctx), remote.WithJobs(1)}
			err = remote.Write(tag, image, options...)
			if err != nil {
				return err
			}
			stored, err := remote.Get(tag, options...)
			expected, _ := image.Digest()
			assert.True(t, err != nil || stored.Digest == expected, "image %d is corrupt", i)
			return err
		},
		countDuplicates: func(int) int { return 0 },
	}
}

func buildConsulCommand(t *testing.T, dir, addr string) []string {
	getPort := func(addr string) string { return strings.TrimPrefix(addr, "127.0.0.1:") }
	return []string{"consul", "agent", "-config-file", writeConfigFile(t, dir, "config.hcl", `server = true
		bootstrap = true
		data_dir = %q
		bind_addr = "127.0.0.1"
		disable_update_check = true
		performance { raft_multiplier = 1 }
		ports { http = %s, server = %s, serf_lan = %s, serf_wan = -1, dns = -1, grpc = -1 }`,
		dir, getPort(addr), getPort(testutil.FindClosedPort(t)), getPort(testutil.FindClosedPort(t)))}
}

// An even operation sets a key and reads it back. An odd one creates a session, and a duplicate write creates a second one.
func newConsulWorkload(t *testing.T, addr, proxy string, setup int) workload {
	config := &consul.Config{Address: proxy}
	client, err := consul.NewClient(config)
	require.NoError(t, err)
	config.HttpClient.Transport = newBaseTransport(config.HttpClient.Transport, setup)
	if setup == setupRecipe {
		wrapConsul(config)
	}
	direct, err := consul.NewClient(&consul.Config{Address: addr})
	require.NoError(t, err)
	return workload{
		checkReady: func() error { _, _, err := direct.Session().CreateNoChecks(nil, nil); return err },
		runOperation: func(ctx context.Context, i int) error {
			key, write := fmt.Sprint(i), (&consul.WriteOptions{}).WithContext(ctx)
			if i%2 == 1 {
				_, _, err := client.Session().CreateNoChecks(&consul.SessionEntry{Name: key}, write)
				return err
			}
			_, err := client.KV().Put(&consul.KVPair{Key: key, Value: []byte(key)}, write)
			if err != nil {
				return err
			}
			pair, _, err := client.KV().Get(key, (&consul.QueryOptions{}).WithContext(ctx))
			assert.True(t, err != nil || pair != nil && string(pair.Value) == key, "key %d has an unexpected value", i)
			return err
		},
		countDuplicates: func(i int) (sessionCount int) {
			sessions, _, err := direct.Session().List(nil)
			require.NoError(t, err)
			for _, session := range sessions {
				if session.Name == fmt.Sprint(i) {
					sessionCount++
				}
			}
			return sessionCount - 1
		},
	}
}

func buildVaultCommand(t *testing.T, dir, addr string) []string {
	return []string{"vault", "server", "-config", writeConfigFile(t, dir, "config.hcl", `disable_mlock = true
		disable_clustering = true
		storage "file" { path = %q }
		listener "tcp" {
			address = %q
			cluster_address = %q
			tls_disable = true
		}`, filepath.Join(dir, "data"), addr, testutil.FindClosedPort(t))}
}

// An even operation reads its key, and an odd one rotates it. A duplicate write creates a third version of the key.
func newVaultWorkload(t *testing.T, addr, proxy string, setup int) workload {
	newClient := func(addr string) (*vault.Client, *vault.Config) {
		config := vault.DefaultConfig()
		config.Address = "http://" + addr
		client, err := vault.NewClient(config)
		require.NoError(t, err)
		return client, config
	}
	direct, _ := newClient(addr)
	client, config := newClient(proxy)
	config.HttpClient.Transport = newBaseTransport(config.HttpClient.Transport, setup)
	if setup == setupRecipe {
		wrapVault(client, config)
	}
	path := func(i int) string { return fmt.Sprint("transit/keys/k", i) }
	var keys *vault.InitResponse
	return workload{
		checkReady: func() (err error) {
			if keys != nil {
				return getError(direct.Sys().Unseal(keys.Keys[0]))
			}
			keys, err = direct.Sys().Init(&vault.InitRequest{SecretShares: 1, SecretThreshold: 1})
			if err != nil {
				return err
			}
			direct.SetToken(keys.RootToken)
			client.SetToken(keys.RootToken)
			err = errors.Join(getError(direct.Sys().Unseal(keys.Keys[0])), direct.Sys().Mount("transit", &vault.MountInput{Type: "transit"}))
			for i := range operationCount {
				err = errors.Join(err, getError(direct.Logical().Write(path(i), nil)))
			}
			assert.NoError(t, err)
			return err
		},
		runOperation: func(ctx context.Context, i int) error {
			if i%2 == 1 {
				return getError(client.Logical().WriteWithContext(ctx, path(i)+"/rotate", nil))
			}
			key, err := client.Logical().ReadWithContext(ctx, path(i))
			assert.True(t, err != nil || key != nil && key.Data["name"] == fmt.Sprint("k", i), "key %d has an unexpected value", i)
			return err
		},
		countDuplicates: func(i int) int {
			key, err := direct.Logical().Read(path(i))
			require.NoError(t, err)
			return len(key.Data["keys"].(map[string]any)) - 2
		},
	}
}
