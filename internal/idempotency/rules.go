package idempotency

import (
	"regexp"
	"slices"
	"strings"
	"sync"
)

// A rule describes requests that are not idempotent although their method is: a
// retry would duplicate the effect, or fail because of the first attempt's effect.
// A rule needs a widely used API, its vendor's source or documentation, and a
// match that no idempotent request shares.
type rule struct {
	methods   methodSet
	condition             // required; must set segment, header or query, which is the index key
	anyOf     []condition // if not empty, at least one is required
	unless    []condition // any of them exempts the request
	source    string
}

// A condition is true if the request matches all of its nonzero fields. Names
// are case-insensitive, and one * in a name matches any text.
type condition struct {
	segment string  // the name of a path segment
	path    matcher // the whole path, without trailing slashes
	header  string  // the name of a header
	query   string  // the name of a query parameter
	value   matcher // the value of header or query
	host    matcher // URL.Host
}

type matcher func(string) bool

type methodSet uint8

const (
	get methodSet = 1 << iota
	put
	del
)

const (
	awsS3   = "aws-sdk-go-v2 service/s3: "
	azure   = "Azure Storage REST API: "
	consul  = "hashicorp/consul "
	nomad   = "hashicorp/nomad "
	vault   = "hashicorp/vault "
	gcp     = "hashicorp/vault-plugin-secrets-gcp plugin/"
	elastic = "elastic/elasticsearch rest-api-spec: "
	doris   = "apache/doris be/src/service/http_service.cpp"
)

var rules = [...]rule{
	{methods: put | del, header: "If-Match", unless: []condition{{header: "If-Match", value: matchValue(`\*`)}}, source: "RFC 9110 13.1.1"},
	{methods: put | del, header: "If-None-Match", source: "RFC 9110 13.1.2"},
	{methods: put | del, header: "If-*-Since", source: "RFC 9110 13.1.3, 13.1.4"},
	{methods: put | del, header: "If", source: "RFC 4918 10.4"},

	// A presigned S3 URL has X-Amz-* headers in its query.
	{methods: put | del, header: "X-Amz-If-*", source: awsS3 + "DeleteObject"},
	{methods: put | del, query: "X-Amz-If-*", source: awsS3 + "PresignDeleteObject"},
	{methods: put, header: "X-Amz-Write-Offset-Bytes", source: awsS3 + "PutObject"},
	{methods: put, query: "X-Amz-Write-Offset-Bytes", source: awsS3 + "PresignPutObject"},
	{methods: put, header: "X-Amz-Rename-Source", unless: []condition{{header: "X-Amz-Client-Token", value: isNotBlank}}, source: awsS3 + "RenameObject"},
	{methods: put, query: "append", source: "Ceph Object Gateway: PUT ?append&position="},

	{methods: put | del, header: "X-Goog-If-*", source: "Cloud Storage XML API: preconditions"},
	{methods: put | del, query: "if*Match", source: "Cloud Storage JSON API: preconditions"},
	{methods: put, query: "compose", source: "Cloud Storage XML API: Compose an object"},

	{methods: put | del, header: "X-Ms-If-*", source: azure + "conditional headers"},
	{methods: put, header: "X-Ms-Blob-Condition-*", source: azure + "Append Block"},
	{methods: put, query: "comp", value: matchValue(`appendblock|snapshot|rename`), source: azure + "Append Block, Snapshot Blob, Rename File"},
	{methods: put, header: "X-Ms-Rename-Source", source: azure + "Path - Create"},
	{
		methods: put, header: "X-Ms-Lease-Action",
		unless: []condition{{header: "X-Ms-Lease-Action", value: matchValue(`renew`)}, {header: "X-Ms-Proposed-Lease-Id", value: isNotBlank}},
		source: azure + "Lease Blob",
	},
	{
		methods: put, header: "X-Ms-Sequence-Number-Action",
		unless: []condition{{header: "X-Ms-Sequence-Number-Action", value: matchValue(`max|update`)}},
		source: azure + "Set Blob Properties",
	},
	{methods: put | del, query: "popreceipt", source: azure + "Update Message, Delete Message"},
	{
		methods: get, segment: "messages", path: matchPathSuffix(`/[^/]+/messages`),
		anyOf:  []condition{{query: "numofmessages"}, {query: "visibilitytimeout"}, {host: isAzureQueueHost}},
		unless: []condition{{query: "peekonly", value: matchValue(`true`)}},
		source: azure + "Get Messages",
	},
	{methods: del, segment: "head", path: matchPathSuffix(`/messages/head`), source: "Azure Service Bus REST API: Receive and Delete Message"},

	{methods: put | del, query: "cas", source: consul + "agent/kvs_endpoint.go"},
	{methods: put, query: "acquire", source: consul + "agent/kvs_endpoint.go"},
	{methods: put, query: "release", source: consul + "agent/kvs_endpoint.go"},
	{methods: put, segment: "txn", path: matchPathSuffix(`/v1/txn`), source: consul + "agent/http_register.go"},
	{methods: put, segment: "session", path: matchPathSuffix(`/v1/session/create`), source: consul + "agent/http_register.go"},
	{methods: put, segment: "fire", path: matchPathSuffix(`/v1/event/fire/.+`), source: consul + "agent/http_register.go"},
	{methods: put, segment: "acl", path: matchPathSuffix(`/v1/acl/(bootstrap|token|token/.+/clone|policy|role|binding-rule|auth-method)`), source: consul + "api/acl.go"},

	{
		methods: put, segment: "dispatch", path: matchPathSuffix(`/v1/job/.+/dispatch`),
		unless: []condition{{query: "idempotency_token", value: isNotBlank}},
		source: nomad + "api/jobs.go",
	},
	{methods: put, segment: "periodic", path: matchPathSuffix(`/v1/job/.+/periodic/force`), source: nomad + "api/jobs.go"},
	{methods: put, query: "lock-acquire", source: nomad + "api/variables.go"},
	{methods: put, query: "lock-release", source: nomad + "api/variables.go"},
	{methods: put, segment: "allocation", path: matchPathSuffix(`/v1/client/allocation/[^/]+/(restart|signal)`), source: nomad + "api/allocations.go"},
	{methods: put, segment: "onetime", path: matchPathSuffix(`/v1/acl/token/onetime/exchange`), source: nomad + "api/acl.go"},
	{methods: put, segment: "keyring", path: matchPathSuffix(`/v1/operator/keyring/rotate`), source: nomad + "api/keyring.go"},

	// Vault handles PUT as POST, and its Go client sends every write as a PUT.
	{methods: put, header: "X-Vault-*", source: vault + "api/logical.go"},
	{methods: put, header: "Authorization", value: isVaultBearerToken, path: matchPathSuffix(`/v1/.+`), source: vault + "http/handler.go"},
	// Each read creates a user or a key. At an engine's default mount the path
	// suffices. At other mounts, and in namespaces, a header must identify Vault.
	{methods: get, segment: "creds", path: matchPathSuffix(`/v1/(database|aws|azure|consul|nomad|rabbitmq|ldap)/creds/[^/]+`), source: vault + "path_creds_create.go"},
	{methods: get, segment: "creds", path: matchPathSuffix(`/v1/.+/creds/[^/]+`), anyOf: vaultClient, unless: vaultStaticRead, source: vault + "path_creds_create.go"},
	{methods: get, segment: "key", path: matchPathSuffix(`/v1/gcp/((roleset|static-account)/[^/]+/key|key/[^/]+)`), source: gcp + "path_role_set_secrets.go"},
	{
		methods: get, segment: "key", path: matchPathSuffix(`/v1/.+/((roleset|static-account)/[^/]+/key|gcp/key/[^/]+)`),
		anyOf: vaultClient, unless: vaultStaticRead, source: gcp + "path_static_account_secrets.go",
	},

	{methods: put | del, query: "if_seq_no", source: elastic + "index.json"},
	{methods: put | del, query: "if_primary_term", source: elastic + "index.json"},
	{
		methods: put | del, query: "version", value: matchValue(`\d+`), // an API version is rarely an integer
		unless: []condition{{query: "version_type", value: matchValue(`external_gte`)}},
		source: elastic + "index.json",
	},
	{methods: put, query: "op_type", value: matchValue(`create`), source: elastic + "index.json"},
	{methods: put, segment: "_create", source: elastic + "create.json"},
	{methods: put, segment: "_bulk", path: matchPathSuffix(`/_bulk`), source: elastic + "bulk.json"},
	{
		methods: put, segment: "_security", path: matchPathSuffix(`/_security/(api_key|api_key/grant|service/.+/credential/token/[^/]+)`),
		source: "elastic/elasticsearch RestCreateApiKeyAction, RestGrantApiKeyAction, RestCreateServiceAccountTokenAction",
	},
	{methods: get, segment: "_search", path: matchPathSuffix(`/_search/scroll(/.+)?`), source: "github.com/elastic/elasticsearch/issues/26433"},

	// Doris and StarRocks deduplicate a stream load by its label. _http_stream has
	// the label in its SQL, and all loads of a transaction share one label.
	{methods: put, segment: "_stream_load", path: matchPathSuffix(`/api/.+/_stream_load`), unless: []condition{streamLoadLabel}, source: doris},
	{methods: put, segment: "_load", path: matchPathSuffix(`/api/[^/]+/[^/]+/_load`), unless: []condition{streamLoadLabel, {query: "label", value: isNotBlank}}, source: doris},
	{methods: put, segment: "_http_stream", path: matchPathSuffix(`/api/_http_stream`), source: doris},
	{methods: put, segment: "transaction", path: matchPathSuffix(`/api/transaction/load`), header: "Label", source: "StarRocks docs: Stream Load transaction interface"},

	{methods: get, segment: "records", path: matchPathSuffix(`/consumers/.+/instances/.+/records`), source: "confluentinc/kafka-rest ConsumersResource.java"},
	{
		methods: get, segment: "bot*", path: matchPathSuffix(`/bot\d+:[^/]+(/test)?/(` + telegramWritePrefixes + `)[a-z]*`),
		unless: []condition{{segment: "sendChatAction"}, {segment: "send*Draft"}},
		source: "tdlib/telegram-bot-api Client.cpp",
	},
	{
		methods: put | del, query: "rev", value: matchValue(`\d+-.+`),
		unless: []condition{{query: "new_edits", value: matchValue(`false`)}},
		source: "apache/couchdb docs: api/document/common",
	},
	{methods: put, segment: "blobs", path: matchPathSuffix(`/v2/.+/blobs/uploads?/.+`), query: "digest", source: "OCI Distribution Specification: Pushing blobs"},
	{methods: put, segment: "pulls", path: matchPathSuffix(`/pulls/[^/]+/merge`), source: "github.com/chdsbd/kodiak/issues/397"},
	{
		methods: put, segment: "contents", path: matchPathSuffix(`(^|/api/v[13])/(repos/[^/]+/[^/]+|repositories/\d+)/contents/.+`),
		source: "GitHub REST API: Create or update file contents",
	},
	{methods: put, segment: "tickets", path: matchPathSuffix(`/api/v2/tickets/(\d+|update_many)(\.json)?`), source: "Zendesk Support API: Update Ticket"},
}

// telegramWritePrefixes select the Bot API methods that create or transfer
// something, or that fail when they are repeated. The API accepts GET for all methods.
const telegramWritePrefixes = `send|copy|forward|post|repost|create|export|upload|save|replace|` +
	`gift|transfer|upgrade|convert|refund|answer|approve|decline|stop|editMessage|deleteMessage$`

var (
	streamLoadLabel = condition{header: "Label", value: isNotBlank}

	vaultClient = []condition{{header: "X-Vault-*"}, {header: "Authorization", value: isVaultBearerToken}}
	// vaultStaticRead matches the key-value and system engines, whose paths can end in any text.
	vaultStaticRead = []condition{{path: matchPathSuffix(`/v1/(.+/)?(secrets?|kv[^/]*|cubbyhole|data|metadata|subkeys|sys)/.+`)}}
)

// isVaultBearerToken checks for the prefixes in hashicorp/vault sdk/helper/consts/token_consts.go.
func isVaultBearerToken(authorization string) bool {
	token, isBearer := strings.CutPrefix(authorization, "Bearer ")
	return isBearer && slices.ContainsFunc([]string{"hvs.", "hvb.", "s.", "b."}, func(prefix string) bool { return strings.HasPrefix(token, prefix) })
}

// isAzureQueueHost also accepts the queue port of Azurite, the emulator.
func isAzureQueueHost(host string) bool {
	return strings.Contains(strings.ToLower(host), ".queue.core.") || strings.HasSuffix(host, ":10001")
}

func isNotBlank(value string) bool { return strings.TrimSpace(value) != "" }

// matchValue matches a whole value, apart from surrounding whitespace.
func matchValue(pattern string) matcher { return compileOnFirstUse(`^\s*(` + pattern + `)\s*$`) }

// matchPathSuffix matches the end of a path, because a reverse proxy can add any prefix.
func matchPathSuffix(pattern string) matcher { return compileOnFirstUse(`(` + pattern + `)$`) }

func compileOnFirstUse(pattern string) matcher {
	getRegexp := sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`(?is)` + pattern) })
	return func(text string) bool { return getRegexp().MatchString(text) }
}
